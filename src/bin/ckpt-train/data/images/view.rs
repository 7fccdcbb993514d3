//! From an image of any size to the one that the model sees: cropping, resizing and flipping.

use ckpt_train::random::Key;
use ckpt_train::{Error, Result};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};

use crate::config::{Framing, Interpolation};

/// An image as its file stores it.
pub(crate) struct Picture {
    /// Starts with `[H, W, 3]`.
    pub(crate) pixels: Vec<u8>,
    /// Height, then width.
    pub(crate) size: [usize; 2],
    /// What would bring it upright.
    pub(crate) orientation: Orientation,
}

/// A part of an image, in fractions of its height and width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct View {
    corner: [f64; 2],
    extent: [f64; 2],
    mirrored: bool,
    /// The fractions are of what this leaves of the image.
    framing: Framing,
}

impl View {
    pub(crate) fn whole(framing: Framing) -> Self {
        Self { corner: [0.0; 2], extent: [1.0; 2], mirrored: false, framing }
    }

    /// The view of a batch's image number `slot`: whole, or random if there is a `key`.
    ///
    /// A random view has 70% to 100% of each side, and is mirrored half of the time.
    pub(crate) fn of(key: Option<Key>, slot: usize, framing: Framing) -> Self {
        let Some(key) = key.map(|key| key.child(slot as u64)) else { return Self::whole(framing) };
        let uniform = |index: usize| f64::from(key.uniform(index as u64));
        let extent = [0, 1].map(|axis| 0.7 + 0.3 * uniform(axis));
        let corner = [0, 1].map(|axis| (1.0 - extent[axis]) * uniform(2 + axis));
        Self { corner, extent, mirrored: uniform(4) < 0.5, framing }
    }

    /// Stretches this part of `source` over `target`, upright. `target` is `[H, W, 3]` of size `to`.
    pub(crate) fn render(self, source: &Picture, target: &mut [u8], to: [usize; 2]) -> Result<()> {
        // Turning the result costs far less than turning the source would.
        let [height, width] = stored_size(source.orientation, to).map(|side| side as u32);
        self.resize(source, target, [height, width])
            .map_err(|cause| Error::Input(format!("cannot resize an image: {cause}")))?;
        if source.orientation != Orientation::NoTransforms
            && let Some(stored) = RgbImage::from_raw(width, height, target.to_vec())
        {
            let mut image = DynamicImage::from(stored);
            image.apply_orientation(source.orientation);
            target.copy_from_slice(image.as_bytes());
        }
        if self.mirrored {
            target.as_chunks_mut::<3>().0.chunks_exact_mut(to[1]).for_each(<[[u8; 3]]>::reverse);
        }
        Ok(())
    }

    /// With antialiasing, as Pillow and torchvision resize.
    fn resize(
        self,
        source: &Picture,
        target: &mut [u8],
        to: [u32; 2],
    ) -> Result<(), Box<dyn std::error::Error>> {
        let [height, width] = source.size.map(|side| side as f64);
        let view = match self.framing.crop {
            Some(fraction) => self.within_centre(source.size, to.map(|side| side as usize), fraction),
            None => self,
        };
        let [top, left] = view.corner;
        let [rows, columns] = view.extent;
        let filter = match self.framing.interpolation {
            Interpolation::Bilinear => FilterType::Bilinear,
            Interpolation::Bicubic => FilterType::CatmullRom,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let source = TypedImageRef::<U8x3>::from_buffer(width as u32, height as u32, &source.pixels)?;
        let mut target = TypedImage::<U8x3>::from_buffer(to[1], to[0], target)?;
        if !self.framing.rounds_as_transformers {
            let options = options.crop(left * width, top * height, columns * width, rows * height);
            return Ok(Resizer::new().resize_typed(&source, &mut target, &options)?);
        }
        // Each pass rounds to bytes, so their order shows in the last bit.
        let mut narrowed = TypedImage::<U8x3>::new(to[1], height as u32);
        let across = options.crop(left * width, 0.0, columns * width, height);
        Resizer::new().resize_typed(&source, &mut narrowed, &across)?;
        let down = options.crop(0.0, top * height, to[1].into(), rows * height);
        // As the source's type, since the resizer is compiled anew, at length, for each.
        let narrowed = TypedImageRef::new(to[1], height as u32, narrowed.pixels())?;
        Ok(Resizer::new().resize_typed(&narrowed, &mut target, &down)?)
    }

    /// This part of the centre of an image of size `from`. The centre is what timm keeps, to the pixel: it resizes
    /// the image in proportion until `to` is a `fraction` of its tighter side, and cuts `to` out of that.
    fn within_centre(mut self, from: [usize; 2], to: [usize; 2], fraction: f64) -> Self {
        let least = to.map(|side| Framing::uncropped(side, fraction));
        let tight = usize::from(least[0] * from[1] < least[1] * from[0]);
        for axis in 0..2 {
            let in_proportion = from[axis] * least[tight] / from[tight];
            let resized = (if self.framing.squashes { least[axis] } else { in_proportion }) as f64;
            let kept = to[axis] as f64;
            let margin = (resized - kept) / 2.0;
            let margin =
                if self.framing.rounds_as_transformers { margin.floor() } else { margin.round_ties_even() };
            self.corner[axis] = (margin + self.corner[axis] * kept) / resized;
            // Rounding must not take the far edge past the image's.
            self.extent[axis] = (self.extent[axis] * kept / resized).min(1.0 - self.corner[axis] - 1e-12);
        }
        self
    }

    /// An upper bound on the temporaries of [`View::render`], for a source of size `from`.
    pub(crate) fn working_bytes(from: [usize; 2], orientation: Orientation, to: [usize; 2]) -> u64 {
        let to = stored_size(orientation, to);
        // Either side may be resized first. Each axis has its weights, the most if bicubic, and each output a list of its own.
        let half_done = 3 * (to[0] * from[1]).max(from[0] * to[1]);
        let weights = |axis: usize| 48 * from[axis] + 160 * to[axis];
        let turning = if orientation == Orientation::NoTransforms { 0 } else { 6 * to[0] * to[1] };
        ((half_done + weights(0) + weights(1)).max(turning) + (16 << 10)) as u64
    }
}

/// The size that an image has before `orientation` brings it to `[height, width]`.
fn stored_size(orientation: Orientation, [height, width]: [usize; 2]) -> [usize; 2] {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [width, height],
        _ => [height, width],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(view: View, grey: &[u8], from: [usize; 2], to: [usize; 2]) -> Vec<u8> {
        let pixels = grey.iter().flat_map(|&value| [value; 3]).collect();
        let source = Picture { pixels, size: from, orientation: Orientation::NoTransforms };
        let mut target = vec![0; 3 * to[0] * to[1]];
        view.render(&source, &mut target, to).unwrap();
        target.into_iter().step_by(3).collect()
    }

    #[test]
    fn a_squashed_image_is_stretched_before_its_centre_is_cut() {
        let view = View::whole(Framing { crop: Some(0.5), squashes: true, ..Framing::STRETCH });
        let centre = view.within_centre([10, 40], [4, 4], 0.5);
        assert_eq!([centre.corner, centre.extent], [[0.25; 2], [0.5; 2]]);
    }

    #[test]
    fn resizing_weighs_pixels_as_a_triangle() {
        let whole = View::whole(Framing::STRETCH);
        assert_eq!(render(whole, &[0, 200], [1, 2], [1, 4]), [0, 50, 150, 200]);
        // The weights are 3/7, 3/7 and 1/7.
        assert_eq!(render(whole, &[0, 70, 140, 210], [4, 1], [2, 1]), [50, 160]);
        assert_eq!(render(whole, &[1, 2, 3, 4, 5, 6], [2, 3], [2, 3]), [1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn a_crop_keeps_the_centre_in_its_proportions() {
        let crop = |fraction| View::whole(Framing { crop: Some(fraction), ..Framing::STRETCH });
        let ramp: Vec<u8> = (0..40).collect();
        assert_eq!(render(crop(1.0), &ramp[..12], [2, 6], [2, 2]), [2, 3, 8, 9]);
        assert_eq!(render(crop(0.5), &ramp, [10, 4], [2, 2]), [17, 18, 21, 22]);
    }

    /// The figures are those of torchvision's `resize` on bytes, which Transformers' processors call.
    #[test]
    fn resizing_as_transformers_does_gives_its_very_bytes() {
        let view = View::whole(Framing { rounds_as_transformers: true, ..Framing::STRETCH });
        let grey: Vec<u8> = (0..63_u32).map(|index| (index * index * 7) as u8).collect();
        let expected = [102, 118, 125, 117, 173, 140, 114, 140, 156, 144, 125, 155];
        assert_eq!(render(view, &grey, [7, 9], [3, 4]), expected);
    }

    #[test]
    fn a_turned_image_is_mirrored_left_to_right_once_it_is_upright() {
        let pixels = (1..=6).flat_map(|value| [value; 3]).collect();
        let source = Picture { pixels, size: [2, 3], orientation: Orientation::Rotate90 };
        let mut target = [0; 18];
        let view = View { mirrored: true, ..View::whole(Framing::STRETCH) };
        view.render(&source, &mut target, [3, 2]).unwrap();
        assert!(target.into_iter().step_by(3).eq([1, 4, 2, 5, 3, 6]), "{target:?}");
    }

    #[test]
    fn random_views_crop_a_little_and_mirror_half_of_the_time() {
        let ramp: Vec<u8> = (0..=200).collect();
        let mut mirrored = 0;
        for slot in 0..400 {
            let seen = render(View::of(Some(Key::new(0)), slot, Framing::STRETCH), &ramp, [1, 201], [1, 201]);
            assert!(seen[0].abs_diff(seen[200]) >= 138, "{seen:?}");
            mirrored += usize::from(seen[0] > seen[200]);
        }
        assert!((170..230).contains(&mirrored), "{mirrored}");
    }
}
