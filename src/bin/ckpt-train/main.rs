//! The `ckpt-train` command.

mod args;
mod commands;
mod config;
mod data;
mod evaluation;
mod export;
mod hub;
mod job;
mod prediction;
mod report;
mod run;
mod tasks;
mod terminal;
mod text;

#[global_allocator]
static ALLOCATOR: ckpt_train::Allocator = ckpt_train::Allocator::new();

fn main() -> std::process::ExitCode {
    commands::main()
}
