//! What the program around a model takes of the host's memory, by name.

use crate::Bytes;

/// One thing that takes memory. A refusal names the largest.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Such as "tokenizer".
    pub name: &'static str,
    /// An upper bound.
    pub bytes: Bytes,
    /// What the user can do to make it smaller.
    pub remedy: Option<&'static str>,
}

impl Part {
    /// With no remedy.
    pub fn new(name: &'static str, bytes: Bytes) -> Self {
        Self { name, bytes, remedy: None }
    }
}

/// What a program's input takes, so that a minimum budget holds it and a refusal names it.
#[derive(Clone, Debug, Default)]
pub struct HostUse {
    /// The most that reading the input takes before the model exists. No lower budget can be met.
    pub opening_bytes: Bytes,
    /// The parts of that which are worth a name.
    pub opening: Vec<Part>,
    /// The same for what is reserved while the model runs.
    pub running: Vec<Part>,
    /// How the user can make a predictor's input smaller.
    pub remedy: Option<&'static str>,
}

impl HostUse {
    /// Adds another moment before the model exists, at which `part` is all that is held.
    #[must_use]
    pub fn or_opening_with(self, part: Part) -> Self {
        if part.bytes <= self.opening_bytes {
            return self;
        }
        Self { opening_bytes: part.bytes, opening: vec![part], ..self }
    }
}
