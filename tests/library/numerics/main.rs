//! What the layers and the models compute, in a program that keeps the system's allocator.

mod layers;
mod models;
mod parity;
#[path = "../../pytorch/mod.rs"]
mod pytorch;
