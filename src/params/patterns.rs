//! How a setting picks parameters or blocks by name.

use glob::Pattern;

use crate::{Error, Result};

/// The places of the `names` that `pattern` picks, of which there must be one.
///
/// It is a prefix, where whole dotted parts win, so that `layer1` leaves `layer10` alone. Or it is a glob,
/// which must cover a name or its first dotted parts.
pub(crate) fn matching(names: &[&str], pattern: &str, setting: &str, noun: &str) -> Result<Vec<usize>> {
    let places = |fits: &dyn Fn(&str) -> bool| {
        let found: Vec<usize> = (0..names.len()).filter(|&place| fits(names[place])).collect();
        (!found.is_empty()).then_some(found)
    };
    let has_whole_parts =
        |name: &str| name.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    if let Some(found) = places(&has_whole_parts).or_else(|| places(&|name| name.starts_with(pattern))) {
        return Ok(found);
    }

    let is_glob = pattern.contains(['*', '?', '[']);
    if is_glob {
        let glob = Pattern::new(pattern)
            .map_err(|cause| Error::Input(format!("{setting}: `{pattern}` is not a glob: {}", cause.msg)))?;
        let covers = |name: &str| {
            glob.matches(name) || name.match_indices('.').any(|(dot, _)| glob.matches(&name[..dot]))
        };
        if let Some(found) = places(&covers) {
            return Ok(found);
        }
    }
    let mut heads: Vec<&str> = names.iter().filter_map(|name| name.split('.').next()).collect();
    heads.dedup();
    heads.truncate(20);
    let verb = if is_glob { "matches" } else { "starts with" };
    Err(Error::Input(format!(
        "{setting}: no {noun}'s name {verb} `{pattern}`; names start with {}",
        heads.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_prefers_whole_parts_and_must_match_something() {
        let names = ["layer1.weight", "layer10.weight", "fc.bias"];
        assert_eq!(matching(&names, "layer1", "freeze", "parameter").unwrap(), [0]);
        assert_eq!(matching(&names, "layer", "freeze", "parameter").unwrap(), [0, 1]);
        let message = matching(&names, "head", "freeze", "parameter").unwrap_err().to_string();
        assert!(message.contains("`head`") && message.contains("layer1, layer10, fc"), "{message}");
    }

    #[test]
    fn a_glob_covers_a_name_or_its_first_parts() {
        let names = ["layers.1.norm.bias", "layers.1.norm2.weight", "layers.12.up.bias", "odd[0].weight"];
        let picked = |pattern| matching(&names, pattern, "freeze", "parameter").map_err(|e| e.to_string());
        assert_eq!(picked("*.bias").unwrap(), [0, 2]);
        assert_eq!(picked("layers.*.norm").unwrap(), [0]);
        assert_eq!(picked("*norm*").unwrap(), [0, 1]);
        assert_eq!(picked("layers.[0-3]").unwrap(), [0, 1]);
        assert_eq!(picked("layers.??").unwrap(), [2]);
        assert_eq!(picked("odd[0]").unwrap(), [3]);
        assert!(picked("*.gain").unwrap_err().contains("no parameter's name matches `*.gain`"));
        assert!(picked("layers.[1").unwrap_err().contains("is not a glob"));
    }
}
