//! How an image becomes a model's input, and the files in which pretrained weights say how it should.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::architecture::Architecture;
use crate::config::limits;

/// What becomes of an image whose shape is not the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Resize {
    Stretch,
    Crop,
    /// Stretches, and then crops.
    Squash,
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
    /// Whether the image is stretched to the model's proportions before that crop.
    pub squashes: bool,
    pub interpolation: Interpolation,
    /// Whether to round as Transformers' processors do. They resize the width first, and round a crop's margin down.
    pub rounds_as_transformers: bool,
}

impl Framing {
    pub(crate) const STRETCH: Self = Self {
        crop: None,
        squashes: false,
        interpolation: Interpolation::Bilinear,
        rounds_as_transformers: false,
    };
    /// 224 of 256.
    pub(crate) const USUAL_CROP: f64 = 0.875;
    pub(crate) const CROPS: RangeInclusive<f64> = 0.25..=1.0;
    pub(crate) const CROPS_IN_WORDS: &str = "a number from 0.25 to 1";

    pub(crate) fn resize(self) -> Resize {
        match self.crop {
            None => Resize::Stretch,
            Some(_) if self.squashes => Resize::Squash,
            Some(_) => Resize::Crop,
        }
    }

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

/// What one of Transformers' image processors does where its file is silent.
#[derive(Clone, Copy)]
struct Processor {
    interpolation: Interpolation,
    crops: bool,
    size: usize,
    /// Whether a `size` of one number is both sides, and not the shorter.
    is_square: bool,
    mean: [f32; 3],
    std: [f32; 3],
}

impl Processor {
    fn of(keys: Architecture) -> Result<Self, String> {
        let vit = Self {
            interpolation: Interpolation::Bilinear,
            crops: false,
            size: 224,
            is_square: true,
            mean: [0.5; 3],
            std: [0.5; 3],
        };
        let beit = Self { interpolation: Interpolation::Bicubic, ..vit };
        let clip = Self {
            crops: true,
            is_square: false,
            mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
            std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
            ..beit
        };
        let key = Some("image_processor_type").filter(|key| keys.find(key).is_some());
        let expected = "that of ViT, DeiT, BEiT, BiT, CLIP or SigLIP, as nothing else is supported";
        keys.get(key.unwrap_or("feature_extractor_type"), Some(vit), expected, |value| {
            let class = value.as_str()?;
            match class.split_once("ImageProcessor").or(class.split_once("FeatureExtractor"))?.0 {
                "ViT" => Some(vit),
                "DeiT" => Some(Self { crops: true, size: 256, ..beit }),
                "Beit" => Some(beit),
                "Siglip" => Some(Self { is_square: false, ..beit }),
                "Bit" | "CLIP" => Some(clip),
                _ => None,
            }
        })
    }

    /// The share of an image that its crop keeps, if it has one, and whether it stretches the image first.
    fn crop(self, keys: Architecture) -> Result<(Option<f64>, bool), String> {
        if !keys.flag_or("do_center_crop", self.crops)? {
            return Ok((None, false));
        }
        keys.only("do_resize", "true where the centre is cropped", |value| value == true)?;
        let size = Architecture(&keys.0["size"]);
        for key in ["longest_edge", "max_height", "max_width"] {
            size.only(key, "absent", |_| false)?;
        }
        let (whole, squashes) = match size.find("shortest_edge") {
            Some(_) => ([size.size("shortest_edge", None, 1..=limits::IMAGE_SIDE)?; 2], false),
            None => {
                let has_two_sides = size.0.is_object() || size.0.is_array();
                let squashes = has_two_sides || keys.flag_or("default_to_square", self.is_square)?;
                (keys.sides("size", Some([self.size; 2]))?, squashes)
            }
        };
        let kept = keys.sides("crop_size", Some([224; 2]))?;
        let shorter = |[height, width]: [usize; 2]| height.min(width) as f64;
        let fraction = shorter(kept) / shorter(whole);
        let is_even = !squashes || kept.map(|side| Framing::uncropped(side, fraction)) == whole;
        match is_even && Framing::CROPS.contains(&fraction) {
            true => Ok((Some(fraction), squashes)),
            false => Err(format!(
                "`crop_size` must be from a quarter to all of `size`, in the same proportions; found {kept:?} of {whole:?}"
            )),
        }
    }
}

impl Preprocessing {
    pub(crate) const IMAGENET: Self =
        Self { framing: Framing::STRETCH, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };

    /// From Transformers' `preprocessor_config.json`, with the defaults of the class that it names, or else ViT's.
    pub(crate) fn from_preprocessor(keys: Architecture) -> Result<Self, String> {
        let class = Processor::of(keys)?;
        keys.only("auto_map", "absent", |_| false)?;
        for key in ["do_pad", "do_flip_channel_order"] {
            keys.only_value(key, false)?;
        }
        let mut mean = [0.0; 3];
        let mut std = [1.0; 3];
        if keys.flag_or("do_normalize", true)? {
            mean = channels(keys, "image_mean", class.mean, f32::MIN)?;
            std = channels(keys, "image_std", class.std, f32::MIN_POSITIVE)?;
        }
        let factor = match keys.flag_or("do_rescale", true)? {
            true => keys.positive("rescale_factor", Some(1.0 / 255.0))?,
            false => 1.0,
        };
        let on_our_scale = |value: f32| (f64::from(value) / (255.0 * factor)) as f32;
        let expected = "2 (bilinear) or 3 (bicubic), as nothing else is supported";
        let interpolation = keys.get("resample", Some(class.interpolation), expected, |value| {
            RESAMPLE.iter().find(|known| value == known.0).map(|known| known.1)
        })?;
        let (crop, squashes) = class.crop(keys)?;
        let framing = Framing { crop, squashes, interpolation, rounds_as_transformers: true };
        Ok(Self { framing, mean: mean.map(on_our_scale), std: std.map(on_our_scale) })
    }

    /// From timm's `config.json`, with the height and the width of the input. `None` for any other file.
    pub(crate) fn from_timm(config: Architecture) -> Result<Option<(Self, [usize; 2])>, String> {
        // Older files have these keys at the top.
        let old = ["crop_pct", "input_size"].into_iter().find_map(|key| config.find(key)).map(|_| config);
        let Some(keys) = config.find("pretrained_cfg").map(Architecture).or(old) else { return Ok(None) };
        keys.only("crop_mode", r#""center" or "squash""#, |value| value == "center" || value == "squash")?;
        let fraction = keys.get("crop_pct", Some(Framing::USUAL_CROP), Framing::CROPS_IN_WORDS, |value| {
            value.as_f64().filter(|fraction| Framing::CROPS.contains(fraction))
        })?;
        let size = keys.get("input_size", Some([224; 2]), "[3, height, width]", |value| {
            let [channels, height, width] = <[usize; 3]>::deserialize(value).ok()?;
            let is_side = |side| (1..=limits::IMAGE_SIDE).contains(&side);
            (channels == 3 && is_side(height) && is_side(width)).then_some([height, width])
        })?;
        let expected = r#""bilinear" or "bicubic", as nothing else is supported"#;
        let interpolation = keys.get("interpolation", Some(Interpolation::Bicubic), expected, |value| {
            Interpolation::deserialize(value).ok()
        })?;
        let squashes = keys.0["crop_mode"] == "squash";
        let asked = Self {
            framing: Framing { crop: Some(fraction), squashes, interpolation, ..Framing::STRETCH },
            mean: channels(keys, "mean", Self::IMAGENET.mean, f32::MIN)?,
            std: channels(keys, "std", Self::IMAGENET.std, f32::MIN_POSITIVE)?,
        };
        Ok(Some((asked, size)))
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
            let [height, width] = [height, width].map(|side| Framing::uncropped(side, fraction));
            json["size"] = match self.framing.squashes {
                true => json!({ "height": height, "width": width }),
                false => json!({ "shortest_edge": height.min(width) }),
            };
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

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &Value) -> Result<Preprocessing, String> {
        Preprocessing::from_preprocessor(Architecture(json))
    }

    #[test]
    fn a_saved_preprocessor_reads_back_the_same() {
        let stretch = Framing { rounds_as_transformers: true, ..Framing::STRETCH };
        let crop = Framing { crop: Some(224.0 / 235.0), interpolation: Interpolation::Bicubic, ..stretch };
        for framing in [stretch, crop, Framing { squashes: true, ..crop }] {
            let saved = Preprocessing { framing, ..Preprocessing::IMAGENET };
            assert_eq!(read(&saved.to_preprocessor([224; 2])), Ok(saved));
        }
    }

    #[test]
    fn what_a_preprocessor_leaves_out_follows_its_class() {
        let framing = |json| {
            let Framing { crop, squashes, interpolation, .. } = read(&json).unwrap().framing;
            (crop, squashes, interpolation)
        };
        let deit = (Some(0.875), true, Interpolation::Bicubic);
        assert_eq!(framing(json!({ "image_processor_type": "DeiTImageProcessorFast" })), deit);
        assert_eq!(framing(json!({ "feature_extractor_type": "DeiTFeatureExtractor", "size": 256 })), deit);
        let clip = json!({ "image_processor_type": "CLIPImageProcessor", "size": 448 });
        assert_eq!(read(&clip).unwrap().mean[1], 0.457_827_5);
        assert_eq!(framing(clip), (Some(0.5), false, Interpolation::Bicubic));
        assert_eq!(framing(json!({})), (None, false, Interpolation::Bilinear));
        for (json, key) in [
            (json!({ "image_processor_type": "ConvNextImageProcessor" }), "`image_processor_type`"),
            (json!({ "do_center_crop": true, "do_resize": false }), "`do_resize`"),
            (json!({ "do_center_crop": true, "size": [256, 320] }), "`crop_size`"),
        ] {
            assert!(read(&json).unwrap_err().contains(key), "{json}");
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
