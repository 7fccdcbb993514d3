//! A small tape over arrays, in place of Candle's `backward()`.
//!
//! An operation records only what its backward needs. Backward frees as it goes, never recurses,
//! and adds to gradients in place.

mod axes;
mod broadcast;
mod context;
mod copies;
mod functions;
mod gradients;
mod lookup;
mod parameters;
mod probing;
mod session;
mod shapes;
mod store;
mod tape;
mod uses;
mod value;

pub use context::Context;
pub(crate) use context::Phase;
pub(crate) use gradients::Gradients;
pub(crate) use lookup::Lookup;
pub use parameters::Parameters;
pub(crate) use parameters::{Binding, Declaration, Init, Parameter, Role, matching};
pub(crate) use probing::{Checks, Probing};
pub(crate) use session::{Constraint, Session};
pub(crate) use store::{Staged, Store};
pub(crate) use tape::{Backward, SlotId, Tape, add_gradient};
pub(crate) use uses::{Cut, ModuleCall, Split, Use};
pub use value::Value;
