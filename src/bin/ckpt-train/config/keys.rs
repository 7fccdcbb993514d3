//! The keys that a config may have, and what to say of one that it may not.

use super::kinds::KindSpec;
use super::other_trainers::pointer;
use super::suggest::{is_spelling_of, near_miss};
use crate::text::excerpt;

/// Every section with its keys. `seed` alone stands outside them, and the kinds of model add to `[model]`.
const SECTIONS: [(&str, &str); 7] = [
    ("model", "kind classes weights freeze quantize"),
    ("lora", "rank alpha dropout targets weights"),
    (
        "data",
        "kind train validation validation_fraction batch_size shuffle image_size resize crop_fraction \
         interpolation augment mean std max_length too_long tokens bucket columns header delimiter quoted encoding \
         loss_on date",
    ),
    (
        "optimizer",
        "kind lr momentum weight_decay eps alpha betas clip_norm schedule warmup_steps state no_decay",
    ),
    ("train", "steps epochs validate_every patience"),
    ("plan", "budget mode half keep_f32 tf32 offload offload_dir"),
    ("checkpoint", "dir every keep save"),
];

fn sections() -> impl Iterator<Item = &'static str> {
    SECTIONS.into_iter().map(|entry| entry.0)
}

pub(super) fn is_section(name: &str) -> bool {
    sections().any(|section| section == name)
}

fn list_sections() -> String {
    format!("the sections are {}", sections().collect::<Vec<_>>().join(", "))
}

pub(super) fn unknown_section<'a>(name: &str, mut keys: impl Iterator<Item = &'a String>) -> String {
    let name = excerpt(name);
    match near_miss(&name, sections()) {
        Some(meant) => format!("unknown section [{name}]; did you mean [{meant}]?"),
        None => match keys.find_map(|key| Some((key, pointer(key)?))) {
            Some((key, ours)) => {
                format!("unknown section [{name}]; {}\nfor `{key}`, set {ours}", list_sections())
            }
            None => format!("unknown section [{name}]; {}", list_sections()),
        },
    }
}

fn last_part(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

/// The keys that there are, given the kinds of model.
#[derive(Debug)]
pub(super) struct Keys {
    /// What the kinds add to `[model]`.
    declared: Vec<&'static str>,
}

impl Keys {
    pub(super) fn of(kinds: &[KindSpec]) -> Self {
        Self { declared: KindSpec::all_keys(kinds).iter().map(|key| key.name).collect() }
    }

    /// Every dotted key.
    pub(super) fn all(&self) -> Vec<String> {
        let mut all = vec!["seed".to_owned()];
        for section in sections() {
            all.extend(self.names_in(section).iter().map(|name| format!("{section}.{name}")));
        }
        all
    }

    fn names_in(&self, section: &str) -> Vec<&'static str> {
        let listed = SECTIONS.into_iter().filter(|entry| entry.0 == section);
        let mut names: Vec<&str> = listed.flat_map(|entry| entry.1.split_whitespace()).collect();
        if section == "model" {
            names.extend(&self.declared);
        }
        names
    }

    pub(super) fn unknown_key(&self, key: &str) -> String {
        let key = excerpt(key);
        let (given_section, name) = key.split_once('.').unwrap_or(("", &key));
        if let Some(ours) = pointer(name) {
            return format!("unknown key `{key}`; for that, set {ours}");
        }
        let section = near_miss(given_section, sections());
        let meant = match section {
            Some(section) => self.meant_in(section, name),
            None if given_section.is_empty() => self.meant_anywhere(name),
            None => None,
        };
        let help = match (meant.filter(|meant| *meant != key), section) {
            (Some(meant), _) => format!("did you mean `{meant}`?"),
            (None, Some(section)) => {
                format!("[{section}] has {}", self.names_in(section).join(", "))
            }
            (None, None) => list_sections(),
        };
        format!("unknown key `{key}`; {help}")
    }

    /// A slip in the name or in the section, but not in both. The right name in another section beats a slip.
    fn meant_in(&self, section: &str, name: &str) -> Option<String> {
        let here = near_miss(name, self.names_in(section));
        let elsewhere = self.all().into_iter().find(|key| is_spelling_of(name, last_part(key)));
        match here {
            Some(meant) if elsewhere.is_none() || is_spelling_of(name, meant) => {
                Some(format!("{section}.{meant}"))
            }
            _ => elsewhere,
        }
    }

    /// For a name with no section.
    fn meant_anywhere(&self, name: &str) -> Option<String> {
        let all = self.all();
        let meant = near_miss(name, all.iter().map(|key| last_part(key)))?;
        self.all().into_iter().find(|key| last_part(key) == meant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unknown_key(key: &str) -> String {
        Keys::of(&crate::tasks::specs()).unknown_key(key)
    }

    #[test]
    fn only_a_near_miss_is_suggested() {
        let near = [
            ("model.hiden", "model.hidden"),
            ("model.hidden_size", "model.hidden"),
            ("model.type", "model.kind"),
            ("data.batch", "data.batch_size"),
            ("data.Batch-Size", "data.batch_size"),
            ("train.batch_size", "data.batch_size"),
            ("train.num_epochs", "train.epochs"),
            ("optimiser.lr", "optimizer.lr"),
            ("optimizer.warmup", "optimizer.warmup_steps"),
            ("optimizer.beta", "optimizer.betas"),
            ("train.seed", "seed"),
            ("budgte", "plan.budget"),
        ];
        for (given, meant) in near {
            let message = unknown_key(given);
            assert!(message.ends_with(&format!("did you mean `{meant}`?")), "{message}");
        }
        let far = "model.lora optimizer.no_decay train.colour \
                   data.resize optimizer.wd colour";
        for given in far.split_whitespace() {
            assert!(!unknown_key(given).contains("did you mean"), "{}", unknown_key(given));
        }
        assert!(unknown_key("train.colour").ends_with("[train] has steps, epochs, validate_every, patience"));
        assert!(unknown_section("colour", [].into_iter()).contains("the sections are model, lora, data"));
    }
}
