//! Everything that decides how a step runs.

use std::ops::Range;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::solver::Action;

/// The type of a block's activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    F32,
    Bf16,
    F16,
}

impl Precision {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// Of each block. A recomputed block must repeat its first pass, so this does not vary by pass.
    pub precisions: Vec<Precision>,
    /// The blocks of each stage.
    pub stages: Vec<Range<usize>>,
    pub actions: Vec<Action>,
    /// The most rows that go through the actions at a time, if the batch is cut into micro-batches.
    pub micro_rows: Option<usize>,
}

impl Schedule {
    /// One with no backward, as a prediction has.
    pub(crate) fn forward(precisions: Vec<Precision>, micro_rows: Option<usize>) -> Self {
        Self { precisions, stages: Vec::new(), actions: Vec::new(), micro_rows }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::solver::Way;

    #[test]
    fn the_schedule_of_a_checkpoint_in_format_1_is_read_and_written_as_it_was() {
        let saved = include_str!("../../tests/saved/format-1/step-00000600/checkpoint.json");
        let saved = &serde_json::from_str::<serde_json::Value>(saved).unwrap()["schedule"];
        let schedule = Schedule::deserialize(saved).unwrap();
        assert!(
            schedule.actions.iter().any(|action| matches!(action, Action::Record { way: Way::PLAIN, .. }))
        );
        assert_eq!(serde_json::to_value(&schedule).unwrap()["actions"], saved["actions"]);
    }
}
