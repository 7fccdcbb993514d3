//! The memory that input takes, and how much of it may be taken before a plan has been made.

use ckpt_train::memory::{self, Part};
use ckpt_train::{Budget, Bytes, Error};

/// What can make input large. A refusal names these.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Need {
    Tokenizer,
    Template,
    Vocabulary,
    ClassNames,
    FileList,
    TextFiles,
    ImageDecoding,
    LongRows,
    RowGroup,
    TensorHeader,
    Arguments,
}

impl Need {
    pub(crate) fn of(self, bytes: u64) -> Part {
        let (name, remedy) = match self {
            Self::Tokenizer => ("tokenizer", "a model with a smaller tokenizer"),
            Self::Template => ("chat template", "a shorter template"),
            Self::Vocabulary => ("vocabulary", "data with fewer distinct tokens"),
            Self::ClassNames => ("class names", "fewer classes"),
            Self::FileList => ("list of image files", "fewer image files, or one idx file of them"),
            Self::TextFiles => ("list of text files", "fewer files, or one JSON Lines file of them"),
            Self::ImageDecoding => ("decoding the largest image", "smaller image files"),
            Self::LongRows => ("parsing the longest row", "shorter rows"),
            Self::RowGroup => ("decoding Parquet", "a file with smaller row groups, or with fewer columns"),
            Self::TensorHeader => ("header of the data file", "a file with only `inputs` and `targets`"),
            Self::Arguments => ("command line", "giving the inputs on standard input"),
        };
        Part { name, bytes: Bytes::new(bytes), remedy: Some(remedy) }
    }
}

/// Upper bounds on a reader's memory, in bytes. Its labels are counted apart.
#[derive(Clone, Debug, Default)]
pub(super) struct Footprint {
    /// From opening to the end.
    pub held: u64,
    /// On top of that while a batch is made, the batch itself aside.
    pub reading: u64,
    /// On top of `held` while opening.
    pub opening: u64,
    /// The parts of `held + opening` that are worth a name.
    pub named_opening: Vec<Part>,
    /// The same for `held + reading`.
    pub named_reading: Vec<Part>,
}

/// What opening input may take of the host's memory.
///
/// A plan needs the data's sizes, so the data is opened first. A reader that would pass its allowance only
/// measures, and gives [`Labels::Unread`](super::Labels::Unread). It must report a footprint above the
/// allowance, so that the plan is refused, with a minimum in which the data can be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    budget: Bytes,
    /// What the program needs with no input at all.
    program: Bytes,
    room: u64,
    /// False where the budget is of a GPU's memory.
    pub(super) is_on_host: bool,
}

impl Allowance {
    pub(crate) const UNLIMITED: Self =
        Self { budget: Bytes::new(u64::MAX), program: Bytes::new(0), room: u64::MAX, is_on_host: true };

    /// Small data is read under any budget, so that its minimum is exact. The program's overhead has this to spare.
    const LEAST_ROOM: Bytes = Bytes::mib(2);

    /// Under a `budget` that is of the host's memory if `on_host`, and else of a GPU's.
    pub(crate) fn new(budget: Budget, on_host: bool) -> Self {
        let limit = match budget {
            _ if !on_host => None,
            Budget::Limit(limit) => Some(limit),
            Budget::Free => memory::free().ok(),
            _ => None,
        };
        let Some(budget) = limit else { return Self { is_on_host: on_host, ..Self::UNLIMITED } };
        let program = memory::overhead();
        Self { budget, program, room: (budget - program).max(Self::LEAST_ROOM).get(), is_on_host: true }
    }

    pub(crate) fn admits(self, bytes: u64) -> bool {
        bytes <= self.room
    }

    pub(super) fn room(self) -> u64 {
        self.room
    }

    /// What is left once `bytes` are taken.
    pub(super) fn less(self, bytes: u64) -> Self {
        Self { room: self.room.saturating_sub(bytes), ..self }
    }

    /// For a `part` without which the input cannot even be measured, so that the minimum stays unknown.
    /// The message states none, since a budget of just that part would be refused in its turn.
    pub(super) fn refuse(self, place: impl std::fmt::Display, part: Part) -> Error {
        let least = (self.program + part.bytes).whole_mib();
        let overhead = least - part.bytes.whole_mib();
        Error::budget(format!(
            "a budget of {} is too small to read {place}, which alone takes {least}; `plan --budget min` finds the least that the run needs\n\
             memory at that point: {} {}, overhead {overhead}\nwhat would lower it: {}",
            self.budget,
            part.name,
            part.bytes.whole_mib(),
            part.remedy.unwrap_or_default()
        ))
    }
}

#[cfg(test)]
impl Allowance {
    pub(super) fn of(room: Bytes) -> Self {
        Self { budget: room, program: Bytes::default(), room: room.get(), is_on_host: true }
    }
}
