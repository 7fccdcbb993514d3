//! How an image becomes a model's input, and the files in which pretrained weights say how it should.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::architecture::Architecture;
use super::limits;

/// What becomes of an image whose shape is not the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Resize {
    Stretch,
    Crop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Interpolation {
    Bilinear,
    Bicubic,
}

/// Pillow's number for each interpolation.
const RESAMPLE: [(u64, Interpolation); 2] = [(2, Interpolation::Bilinear), (3, Interpolation::Bicubic)];

/// Which part of an image a model sees, and how that is resized.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Framing {
    /// The share of the shorter side that a crop of the centre keeps. `None` stretches the whole image.
    pub crop: Option<f64>,
    pub interpolation: Interpolation,
    /// Whether to round as Transformers' processors do. They resize the width first, and round a crop's margin down.
    pub rounds_as_transformers: bool,
}

impl Framing {
    pub(crate) const STRETCH: Self =
        Self { crop: None, interpolation: Interpolation::Bilinear, rounds_as_transformers: false };
    /// 224 of 256.
    pub(super) const USUAL_CROP: f64 = 0.875;
    pub(super) const CROPS: RangeInclusive<f64> = 0.25..=1.0;
    pub(super) const CROPS_IN_WORDS: &str = "a number from 0.25 to 1";

    /// The length that an image's side is resized to before `side` pixels of it are kept.
    pub(crate) fn uncropped(side: usize, fraction: f64) -> usize {
        // A fraction that was worked out from two sides must give the longer one back.
        (side as f64 / fraction + 1e-6) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Preprocessing {
    pub framing: Framing,
    /// Of each channel, on a scale from 0 to 1.
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Preprocessing {
    pub(crate) const IMAGENET: Self =
        Self { framing: Framing::STRETCH, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };

    /// From Transformers' `preprocessor_config.json`, with ViT's defaults.
    pub(super) fn from_preprocessor(keys: Architecture, notices: &mut Vec<String>) -> Result<Self, String> {
        for key in ["do_pad", "do_flip_channel_order"] {
            keys.only(key, "false", |value| value == false)?;
        }
        let mut mean = [0.0; 3];
        let mut std = [1.0; 3];
        if keys.flag_or("do_normalize", true)? {
            mean = channels(keys, "image_mean", [0.5; 3], f32::MIN)?;
            std = channels(keys, "image_std", [0.5; 3], f32::MIN_POSITIVE)?;
        }
        let factor = match keys.flag_or("do_rescale", true)? {
            true => keys.positive("rescale_factor", Some(1.0 / 255.0))?,
            false => 1.0,
        };
        let on_our_scale = |value: f32| (f64::from(value) / (255.0 * factor)) as f32;
        let expected = "2 (bilinear) or 3 (bicubic), as nothing else is supported";
        let interpolation = keys.get("resample", Some(Interpolation::Bilinear), expected, |value| {
            RESAMPLE.iter().find(|known| value == known.0).map(|known| known.1)
        })?;
        let framing =
            Framing { crop: centre_crop(keys, notices)?, interpolation, rounds_as_transformers: true };
        Ok(Self { framing, mean: mean.map(on_our_scale), std: std.map(on_our_scale) })
    }

    /// From timm's `config.json`. `None` for any other.
    pub(crate) fn from_timm(config: Architecture) -> Result<Option<Self>, String> {
        // Older files have these keys at the top.
        let keys = config.find("pretrained_cfg").map_or(config, Architecture);
        if keys.find("crop_pct").is_none() {
            return Ok(None);
        }
        keys.only("crop_mode", r#""center""#, |value| value == "center")?;
        let fraction = keys.get("crop_pct", None, Framing::CROPS_IN_WORDS, |value| {
            value.as_f64().filter(|fraction| Framing::CROPS.contains(fraction))
        })?;
        let expected = r#""bilinear" or "bicubic", as nothing else is supported"#;
        let interpolation = keys.get("interpolation", Some(Interpolation::Bicubic), expected, |value| {
            Interpolation::deserialize(value).ok()
        })?;
        Ok(Some(Self {
            framing: Framing { crop: Some(fraction), interpolation, ..Framing::STRETCH },
            mean: channels(keys, "mean", Self::IMAGENET.mean, f32::MIN)?,
            std: channels(keys, "std", Self::IMAGENET.std, f32::MIN_POSITIVE)?,
        }))
    }

    /// The `preprocessor_config.json` with which Transformers does the same, for a model that sees `size`.
    pub(crate) fn to_preprocessor(self, [height, width]: [usize; 2]) -> Value {
        let size = json!({ "height": height, "width": width });
        let resample = RESAMPLE.iter().find(|known| known.1 == self.framing.interpolation);
        // By way of text, so that 0.485 does not become 0.48500001430511475.
        let short = |value: f32| value.to_string().parse().unwrap_or(f64::from(value));
        let mut json = json!({
            "image_processor_type": "ViTImageProcessor",
            "do_resize": true,
            "size": size,
            "resample": resample.map(|known| known.0),
            "do_rescale": true,
            "rescale_factor": 1.0 / 255.0,
            "do_normalize": true,
            "image_mean": self.mean.map(short),
            "image_std": self.std.map(short),
        });
        if let Some(fraction) = self.framing.crop {
            json["size"] = json!({ "shortest_edge": Framing::uncropped(height.min(width), fraction) });
            json["do_center_crop"] = true.into();
            json["crop_size"] = size;
        }
        json
    }
}

/// One number or three, none below `least`.
fn channels(keys: Architecture, key: &str, default: [f32; 3], least: f32) -> Result<[f32; 3], String> {
    let number = |value: &Value| value.as_f64().map(|x| x as f32).filter(|x| (least..=f32::MAX).contains(x));
    let expected = if least > 0.0 { "one number above 0, or three" } else { "one number, or three" };
    keys.get(key, Some(default), expected, |value| match value {
        Value::Array(list) => list.iter().map(number).collect::<Option<Vec<_>>>()?.try_into().ok(),
        one => Some([number(one)?; 3]),
    })
}

/// The share that a preprocessor's crop keeps, if it has one.
fn centre_crop(keys: Architecture, notices: &mut Vec<String>) -> Result<Option<f64>, String> {
    if !keys.flag("do_center_crop")? {
        return Ok(None);
    }
    let shorter = |[height, width]: [usize; 2]| height.min(width);
    let kept = shorter(keys.sides("crop_size", None)?);
    let size = Architecture(&keys.0["size"]);
    let whole = if size.find("shortest_edge").is_some() {
        size.size("shortest_edge", None, 1..=limits::IMAGE_SIDE)?
    } else {
        notices
            .push("it stretches an image before it crops; here a cropped image keeps its proportions".into());
        shorter(keys.sides("size", Some([224; 2]))?)
    };
    let fraction = kept as f64 / whole as f64;
    match Framing::CROPS.contains(&fraction) {
        true => Ok(Some(fraction)),
        false => Err(format!("`crop_size` must be from a quarter to all of `size`; found {kept} of {whole}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &Value) -> Result<Preprocessing, String> {
        Preprocessing::from_preprocessor(Architecture(json), &mut Vec::new())
    }

    #[test]
    fn a_saved_preprocessor_reads_back_the_same() {
        let stretch = Framing { rounds_as_transformers: true, ..Framing::STRETCH };
        let crop = Framing { crop: Some(224.0 / 235.0), interpolation: Interpolation::Bicubic, ..stretch };
        for framing in [stretch, crop] {
            let saved = Preprocessing { framing, ..Preprocessing::IMAGENET };
            assert_eq!(read(&saved.to_preprocessor([224; 2])), Ok(saved));
        }
    }

    #[test]
    fn another_scale_of_pixels_is_folded_into_the_mean_and_the_deviation() {
        let raw =
            read(&json!({ "do_rescale": false, "image_mean": 51, "image_std": [255, 510, 51] })).unwrap();
        assert_eq!([raw.mean, raw.std], [[0.2; 3], [1.0, 2.0, 0.2]]);
        assert!(read(&json!({ "resample": 1 })).unwrap_err().contains("`resample` must be 2"));
    }
}
