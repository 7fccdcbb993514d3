//! What a Transformers model was made to do, by the class that its `config.json` names.

use std::path::Path;

use ckpt_train::Result;

use super::architecture::Architecture;
use super::class_names::for_each_class;
use super::families::Family;

const CLASSIFIERS: [&str; 2] = ["ForSequenceClassification", "ForImageClassification"];

/// The class in the `config.json` at `path`, if its head does not give one class to a whole text or image.
/// A tagger's head has a classifier's name and shape, so the weights cannot tell.
pub(crate) fn other_head(path: &Path) -> Result<Option<String>> {
    Ok(Architecture(&for_each_class(path, |_, _| {})?).class_other_than(&CLASSIFIERS))
}

/// Refuses a reward model, a tagger or the like, which would otherwise be run with its embedding for a head.
pub(super) fn check_language_model(keys: Architecture) -> Result<(), String> {
    // One that was saved without its head is whole if its output layer is tied.
    let classes: Vec<&str> =
        Family::ALL.iter().map(|family| family.bare_class).chain(["ForCausalLM"]).collect();
    keys.class_other_than(&classes).map_or(Ok(()), |class| {
        Err(format!(
            "`architectures` says that this is a {class}, which was not trained to predict the next token; \
             use the language model that it was made from"
        ))
    })
}
