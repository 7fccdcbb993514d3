//! Recurrent cells, and the state that they carry.

mod carry;
mod gru;
mod lstm;
mod projections;

pub use carry::Carry;
pub use gru::GruCell;
pub use lstm::LstmCell;
