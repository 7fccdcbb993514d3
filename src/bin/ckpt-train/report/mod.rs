//! The page of `--report`: one HTML file with its styles, its code and its data inside.

mod curve;
pub(crate) mod destination;
pub(crate) mod page;

use ckpt_train::Plan;
use ckpt_train::trace::{PhaseMemory, Trace};
use serde::Serialize;

pub(crate) use self::curve::Curves;

/// One plan and its step. `assets/types.d.ts` describes what the page reads of it.
#[derive(Serialize)]
pub(crate) struct Run<'a> {
    pub plan: &'a Plan,
    /// Whether the trace is of a real step rather than a prediction.
    pub measured: bool,
    pub trace: Option<&'a Trace>,
    /// The phases of each step that was profiled.
    pub steps: &'a [Vec<PhaseMemory>],
    pub losses: Vec<curve::Point>,
    pub validation_losses: Vec<curve::Point>,
}

impl<'a> Run<'a> {
    pub(crate) fn new(plan: &'a Plan, trace: Option<&'a Trace>, measured: bool, curves: Curves) -> Self {
        let losses = curves.training.into_vec();
        Self { plan, measured, trace, steps: &[], losses, validation_losses: curves.validation.into_vec() }
    }
}

/// What is trained.
pub(crate) struct Subject {
    pub title: String,
    /// What this kind of model's accuracy is called.
    pub accuracy_name: &'static str,
}
