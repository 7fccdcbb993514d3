//! The `ckpt-train` command: flags in; tables, JSON and an exit status out.

mod check;
mod compare;
mod eval;
mod inspect;
mod max_batch;
pub(crate) mod plan;
mod predict;
mod preview;
mod profile;
mod train;

use std::process::ExitCode;

use ckpt_train::{Error, Result};

use self::predict::Question;
use crate::args::usage;
use crate::args::{Args, Command};
use crate::job::processes;
use crate::prediction::Chat;
use crate::terminal::output::say;
use crate::terminal::{output, status};
use crate::text::shown;
use crate::{export, tasks};

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    std::panic::set_hook(Box::new(|fault| {
        output::mute(false);
        say(format_args!("error: an internal fault, which is a bug in ckpt-train: {fault}"));
        std::process::exit(status::FAILED.into());
    }));
    let mut args = match usage::parse(std::env::args_os().collect()) {
        Ok(args) => args,
        // The message quotes what the user typed.
        Err(misuse) if misuse.use_stderr() => {
            say(misuse.render().to_string().trim_end());
            return status::BAD_INPUT.into();
        }
        Err(help) => help.exit(),
    };
    let processes = match processes::join() {
        Ok(processes) => processes,
        Err(error) => return fail(&error),
    };
    args.flags.processes = processes.clone();
    // No process ends before `processes` is dropped in all, so the first has its say.
    processes.together(|| run(args)).unwrap_or_else(|error| fail(&error))
}

fn fail(error: &Error) -> ExitCode {
    say(format_args!("error: {error}"));
    ExitCode::from(match error {
        Error::Input(_) | Error::Model(_) => status::BAD_INPUT,
        Error::Budget(_) => status::BUDGET,
        _ => status::FAILED,
    })
}

fn run(Args { command, config, flags }: Args) -> Result<ExitCode> {
    if !matches!(command, None | Some(Command::Train { .. })) {
        processes::require_alone(&flags.processes)?;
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
