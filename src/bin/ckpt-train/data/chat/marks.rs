//! The keys with which data sets mark a row or an answer as one not to learn.

use serde_json::Value;

use crate::text::excerpt;

pub(super) type Object = serde_json::Map<String, Value>;

/// Each of these says yes to learning.
const WEIGHTS: [&str; 8] =
    ["weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable", "kto_tag"];
/// So do these. But other data sets hold a class, a score or a text under the same names.
const VERDICTS: [&str; 8] =
    ["label", "desirable", "accepted", "chosen", "preferred", "correct", "good", "approved"];
/// These say no.
const REJECTIONS: [&str; 3] = ["rejected", "undesirable", "bad"];

/// A yes or a no, as JSON or a table spells it.
fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.trim().to_lowercase().parse().ok())
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

/// Whether a row or a message with these `fields` is to be learnt.
pub(super) fn is_wanted(fields: &Object) -> Result<bool, String> {
    for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        let name = key.trim().to_lowercase();
        let name = name.strip_prefix("is_").unwrap_or(&name);
        let fault = |why: &str| format!("`{}` is {}, {why}", excerpt(key), excerpt(&value.to_string()));
        let word = value.as_str().unwrap_or_default().trim().to_lowercase();
        let is_wanted = match (flag(value), number(value)) {
            (Some(flag), _) if REJECTIONS.contains(&name) => !flag,
            (_, Some(number)) if REJECTIONS.contains(&name) => number != 1.0,
            (Some(flag), _) => flag || !(WEIGHTS.contains(&name) || VERDICTS.contains(&name)),
            (_, Some(number @ (0.0 | 1.0))) if WEIGHTS.contains(&name) => number == 1.0,
            _ if name.ends_with("weight") && WEIGHTS.contains(&name) => {
                return Err(fault("but an answer is either learnt or not; write 1 or 0"));
            }
            (_, Some(0.0 | -1.0)) if VERDICTS.contains(&name) => {
                return Err(fault(
                    "which may mark an answer to avoid; if so write false, and if not rename or remove the key",
                ));
            }
            _ => name != "label" || !(REJECTIONS.contains(&&*word) || word == "incorrect"),
        };
        if !is_wanted {
            return Ok(false);
        }
    }
    Ok(true)
}
