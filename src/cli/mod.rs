//! The `ckpt-train` command: flags in; tables, JSON and an exit status out.

mod advice;
mod args;
mod check;
mod compare;
mod dealing;
mod defaults;
mod destination;
mod eval;
mod export;
mod hub;
mod inspect;
mod interrupt;
mod job;
mod judging;
mod launching;
mod log;
mod max_batch;
mod options;
mod outcome;
mod output;
mod overview;
mod page;
mod patience;
mod plan;
mod predict;
mod prediction;
mod preview;
mod profile;
mod progress;
mod recognise;
mod record;
mod retention;
mod runs;
mod series;
mod source;
mod start;
mod status;
pub(crate) mod tasks;
mod train;
mod training;
mod tuning;
mod usage;
mod weights;

use std::process::ExitCode;

use self::args::{Args, Command};
use self::output::note;
use self::predict::Question;
use self::prediction::Chat;
use crate::error::shown;
use crate::{Error, Result};

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    std::panic::set_hook(Box::new(|fault| {
        output::mute(false);
        note(format_args!("error: an internal fault, which is a bug in ckpt-train: {fault}"));
        std::process::exit(status::FAILED.into());
    }));
    let mut args = match usage::parse(std::env::args_os().collect()) {
        Ok(args) => args,
        // The message quotes what the user typed.
        Err(misuse) if misuse.use_stderr() => {
            note(misuse.render().to_string().trim_end());
            return status::BAD_INPUT.into();
        }
        Err(help) => help.exit(),
    };
    let processes = match launching::join() {
        Ok(processes) => processes,
        Err(error) => return fail(&error),
    };
    args.flags.processes = processes.clone();
    // No process ends before `processes` is dropped in all, so the first has its say.
    processes.together(|| run(args)).unwrap_or_else(|error| fail(&error))
}

fn fail(error: &Error) -> ExitCode {
    note(format_args!("error: {error}"));
    ExitCode::from(match error {
        Error::Input(_) | Error::Model(_) => status::BAD_INPUT,
        Error::Budget(_) => status::BUDGET,
        _ => status::FAILED,
    })
}

fn run(Args { command, config, flags }: Args) -> Result<ExitCode> {
    if !matches!(command, None | Some(Command::Train { .. })) {
        launching::require_alone(&flags.processes)?;
    }
    let done = match (command, config) {
        (Some(Command::Train { config }), None) | (None, Some(config)) => return train::run(&config, &flags),
        (Some(Command::Plan { config, questions }), None) => plan::run(&config, questions, flags),
        (Some(Command::Profile { config, steps, trace }), None) => {
            profile::run(&config, steps, trace.as_deref(), &flags)
        }
        (Some(Command::Compare { config, steps }), None) => compare::run(&config, steps, flags),
        (Some(Command::Eval { checkpoint }), None) => eval::run(&checkpoint, &flags),
        (Some(Command::Predict { checkpoint, inputs, top, csv, chat, system, sampling }), None) => {
            let chat = chat.then_some(Chat { system, keeps_history: false });
            predict::run(
                &checkpoint,
                Question { inputs, top: top.get(), is_csv: csv, sampling, chat },
                &flags,
            )
        }
        (Some(Command::Chat { source, system, sampling }), None) => {
            predict::run(&source, Question::conversation(system, sampling), &flags)
        }
        (Some(Command::Export { source, out, dtype }), None) => export::run(&source, &out, dtype, &flags),
        (Some(Command::Preview { config, rows }), None) => preview::run(&config, rows.get(), &flags),
        (Some(Command::Inspect { checkpoint }), None) => inspect::run(&checkpoint, &flags),
        (Some(Command::Completions { shell }), None) => usage::print_completions(shell),
        (Some(Command::Check { quick }), None) => return check::run(quick, &flags),
        (Some(Command::Init { kind }), None) => output::print(tasks::template(kind.as_deref())?.trim_end()),
        (Some(_), Some(stray)) => {
            Err(Error::Input(format!("`{}` must come after the command", shown(&stray))))
        }
        (None, None) => {
            Err(Error::Input("name a config file; `ckpt-train init > config.toml` makes one".into()))
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}
