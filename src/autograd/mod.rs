//! A small tape over arrays, in place of Candle's `backward()`.
//!
//! An operation records only what its backward needs. Backward frees as it goes, never recurses,
//! and adds to gradients in place.

mod axes;
mod broadcast;
mod context;
mod finishing;
mod form;
mod functions;
mod gathering;
mod gradients;
mod guesses;
mod hand;
mod listing;
mod lookup;
pub(crate) mod lora;
mod matrix;
mod means;
mod named;
mod parameters;
mod patterns;
mod placed;
mod placement;
mod probing;
mod reading;
mod session;
mod shapes;
mod store;
mod summing;
mod tape;
mod token_rows;
mod uses;
mod value;

pub use context::Context;
pub(crate) use context::Phase;
pub(crate) use form::{Form, rows_and_width};
pub(crate) use gradients::{Gradients, Grouping, Piece};
pub(crate) use guesses::Guesses;
pub(crate) use hand::Hand;
pub use listing::ParameterInfo;
pub(crate) use lookup::Lookup;
pub use lora::Lora;
pub(crate) use matrix::WeightMatrix;
pub(crate) use means::{Loss, Means, Scorer, Weigh, divisor};
pub use named::NamedMetrics;
pub use parameters::Parameters;
pub(crate) use parameters::{Binding, Declaration, Init, Parameter, Role, Usage};
pub(crate) use patterns::matching;
pub(crate) use placed::{PIECE, Placed};
pub(crate) use placement::{Holding, Item, Placement};
pub(crate) use probing::{Checks, Probing};
pub(crate) use session::{BatchStatistics, Constraint, Session};
pub(crate) use store::{Staged, Store};
pub(crate) use tape::{Backward, SlotId, Tape, add_gradient};
pub(crate) use token_rows::{TOKEN_ROWS, TokenRows};
pub(crate) use uses::{Cut, ModuleCall, Split, Use};
pub use value::Value;
