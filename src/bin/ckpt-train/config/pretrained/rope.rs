//! A rotary embedding, as `config.json` describes it.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::architecture::Architecture;
use super::families::Family;

const FIRST_CONTEXT: &str = "original_max_position_embeddings";

#[derive(Clone, Copy)]
pub(crate) struct Rope {
    pub theta: f64,
    /// How many times slower its waves are made.
    pub factor: f64,
    /// Llama 3 slows the long waves, keeps the short ones, and blends those in between. These are the context that
    /// it first had, and the turns within that at which the blend starts and ends.
    pub band: Option<[f64; 3]>,
}

impl Rope {
    /// Transformers 5 writes `rope_parameters`; earlier ones write `rope_theta` and `rope_scaling`.
    pub(crate) fn read(keys: Architecture) -> Result<Self, String> {
        keys.only("partial_rotary_factor", "1", |value| value.as_f64() == Some(1.0))?;
        let [scaling, parameters] = [object(keys, "rope_scaling")?, object(keys, "rope_parameters")?];
        let family = Family::of(keys)?;
        let has_two = family.local_theta.is_some();
        let is_by_layer = |key: &String| ["full_attention", "sliding_attention"].contains(&key.as_str());
        if scaling.keys().any(is_by_layer) || parameters.keys().any(|key| is_by_layer(key) != has_two) {
            return Err(
                "`rope_parameters` must have an entry for each type of layer in a Gemma 3, and one set of \
                        values in any other model"
                    .into(),
            );
        }
        let mut rope;
        if has_two {
            rope = object(Architecture(&keys.0["rope_parameters"]), "full_attention")?;
            if rope.is_empty() && scaling.contains_key("type") && !scaling.contains_key("rope_type") {
                return Err(
                    "`rope_scaling` must give its `type` as `rope_type`: for a Gemma 3, one version of \
                            Transformers follows `type` and another does not"
                        .into(),
                );
            }
            rope.extend(scaling);
        } else {
            rope = if scaling.is_empty() { parameters } else { scaling };
            rope.extend(keys.find(FIRST_CONTEXT).map(|context| (FIRST_CONTEXT.into(), context.clone())));
        }
        let theta = keys.positive("rope_theta", Some(family.theta))?;
        Self::of(Architecture(&rope.into()), theta, keys)
    }

    /// That of the sliding layers, if they have their own.
    pub(crate) fn read_local(keys: Architecture) -> Result<Option<Self>, String> {
        let Some(usual) = Family::of(keys)?.local_theta else { return Ok(None) };
        let theta = keys.positive("rope_local_base_freq", Some(usual))?;
        Self::of(Architecture(&keys.0["rope_parameters"]["sliding_attention"]), theta, keys).map(Some)
    }

    /// What `rope` leaves out is `theta`, and the context of the `model`.
    fn of(rope: Architecture, theta: f64, model: Architecture) -> Result<Self, String> {
        rope.only("partial_rotary_factor", "1", |value| value.as_f64() == Some(1.0))?;
        let key = if rope.find("rope_type").is_some() { "rope_type" } else { "type" };
        rope.only(key, r#""default", "linear" or "llama3""#, |kind| {
            ["default", "linear", "llama3"].iter().any(|known| kind == known)
        })?;
        let kind = rope.find(key).and_then(Value::as_str).unwrap_or("default");
        let factor = if kind == "default" { 1.0 } else { rope.positive("factor", None)? };
        let mut band = None;
        if kind == "llama3" {
            let low = rope.positive("low_freq_factor", None)?;
            let high = rope.positive("high_freq_factor", None)?;
            if low >= high {
                return Err(format!(
                    "`low_freq_factor` must be below `high_freq_factor`; found {low} and {high}"
                ));
            }
            let context = model.positive("max_position_embeddings", Some(Family::of(model)?.context))?;
            band = Some([rope.positive(FIRST_CONTEXT, Some(context))?, low, high]);
        }
        Ok(Self { theta: rope.positive("rope_theta", Some(theta))?, factor, band })
    }

    pub(crate) fn frequencies(self, head_width: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / head_width as f64);
            let kept = self.band.map_or(0.0, |[context, low, high]| {
                ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0)
            });
            (plain * (kept + (1.0 - kept) * self.factor.recip())) as f32
        };
        (0..head_width / 2).map(frequency).collect()
    }
}

fn object(keys: Architecture, key: &str) -> Result<Map<String, Value>, String> {
    keys.get(key, Some(Map::new()), "an object", |value| value.as_object().cloned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(config: Value) -> Result<(f64, f64, Option<f64>), String> {
        Rope::read(Architecture(&config)).map(|rope| (rope.theta, rope.factor, rope.band.map(|band| band[0])))
    }

    #[test]
    fn the_first_context_of_llama_3_is_found_where_transformers_finds_it() {
        let rope = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4 });
        let mut config = json!({ "model_type": "llama", "rope_scaling": rope });
        assert_eq!(read(config.clone()), Ok((1e4, 8.0, Some(2048.0))));
        config["max_position_embeddings"] = 16.into();
        assert_eq!(read(config.clone()), Ok((1e4, 8.0, Some(16.0))));
        config["rope_scaling"][FIRST_CONTEXT] = 32.into();
        assert_eq!(read(config.clone()), Ok((1e4, 8.0, Some(32.0))));
        config[FIRST_CONTEXT] = 64.into();
        assert_eq!(read(config), Ok((1e4, 8.0, Some(64.0))));
    }

    #[test]
    fn old_and_new_keys_combine_as_in_transformers() {
        let [linear, plain] = [json!({ "rope_type": "linear", "factor": 2 }), json!({ "rope_theta": 50 })];
        let llama = |scaling: &Value| json!({ "model_type": "llama", "rope_scaling": scaling, "rope_parameters": plain });
        assert_eq!(read(llama(&json!({}))), Ok((50.0, 1.0, None)));
        assert_eq!(read(llama(&linear)), Ok((1e4, 2.0, None)));
        let mut gemma = llama(&linear);
        gemma["model_type"] = "gemma3_text".into();
        assert!(read(gemma.clone()).unwrap_err().contains("each type of layer"));
        gemma["rope_parameters"] = json!({ "full_attention": plain });
        assert_eq!(read(gemma), Ok((50.0, 2.0, None)));
        assert!(read(llama(&json!("linear"))).unwrap_err().contains("`rope_scaling` must be an object"));
    }
}
