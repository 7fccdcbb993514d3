//! Reads the command line. Every shared flag is accepted by every command, but shown only where it has an effect.

use std::ffi::OsString;
use std::path::Path;

use ckpt_train::Result;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches};
use clap_complete::Shell;

use super::{Args, Flags};
use crate::config::near_miss;
use crate::terminal::output::{print, warn};
use crate::text::excerpt;

const PROGRAM: &str = "ckpt-train";
/// Given both before and after the command, this flag keeps all its values. Clap would drop the earlier ones.
const REPEATABLE: &str = "set";

/// Whether the shared flag with this id has an effect on `command`.
fn uses(command: &str, flag: &str) -> bool {
    let used: &[&str] = match command {
        "train" => return true,
        "plan" | "profile" | "eval" => &["budget", "mode", "device", "set", "report", "json"],
        "compare" => &["budget", "device", "set", "report", "json"],
        "predict" | "chat" => &["budget", "device", "set", "json"],
        "preview" => &["budget", "set", "json"],
        "export" => &["budget", "set", "overwrite", "json"],
        "check" => &["device", "json"],
        "inspect" => &["json"],
        _ => &[],
    };
    used.contains(&flag)
}

fn shared_flags() -> Vec<Arg> {
    Args::command().get_arguments().filter(|flag| flag.is_global_set()).cloned().collect()
}

/// Gives each command its own copy of the shared flags. `adapt` is told whether the command uses one.
fn with_own_flags(program: clap::Command, adapt: impl Fn(Arg, bool) -> Option<Arg>) -> clap::Command {
    let flags = shared_flags();
    program.mut_subcommands(|command| {
        let own = |flag: &Arg| adapt(flag.clone(), uses(command.get_name(), flag.get_id().as_str()));
        let own: Vec<Arg> = flags.iter().filter_map(own).collect();
        command.args(own)
    })
}

fn parser() -> clap::Command {
    let local = |flag: Arg| if flag.get_id() == REPEATABLE { flag.global(false) } else { flag };
    let adapt = |flag, used: bool| Some(if used { local(flag) } else { local(flag).hide(true) });
    with_own_flags(Args::command().mut_args(local), adapt)
}

/// Parses `words`, which start with the program's name, and warns of each flag that has no effect.
pub(crate) fn parse(words: Vec<OsString>) -> Result<Args, clap::Error> {
    let mut parser = parser();
    if let Some(message) = unknown_command(&parser, &words) {
        return Err(clap::Error::raw(ErrorKind::InvalidSubcommand, message));
    }
    let matches = parser.try_get_matches_from_mut(words)?;
    let mut args = Args::from_arg_matches(&matches)?;
    if let Some((command, own)) = matches.subcommand() {
        args.flags.set.extend(own.get_many::<String>(REPEATABLE).into_iter().flatten().cloned());
        let is_typed =
            |level: &ArgMatches, id: &str| level.value_source(id) == Some(ValueSource::CommandLine);
        let typed = own.ids().chain(matches.ids()).map(|id| id.as_str());
        let level_of = |id: &str| if own.ids().any(|own| own == id) { own } else { &matches };
        args.flags.typed = typed.filter(|id| is_typed(level_of(id), id)).map(String::from).collect();
        for flag in shared_flags().iter().map(|flag| flag.get_id().as_str()) {
            if !uses(command, flag) {
                warn_if_typed(&args.flags, &[flag], &format!("`{command}`"));
            }
        }
    }
    Ok(args)
}

/// Says of each flag with one of these `ids` that the user typed that it has no effect on `what`.
pub(crate) fn warn_if_typed(flags: &Flags, ids: &[&str], what: &str) {
    for id in ids.iter().filter(|id| flags.typed.iter().any(|typed| typed == *id)) {
        warn(format_args!("--{} has no effect on {what}", id.replace('_', "-")));
    }
}

/// The first word that is neither a flag nor a flag's value, unless `--` comes before it.
fn first_operand<'a>(parser: &clap::Command, words: &'a [OsString]) -> Option<&'a str> {
    let mut words = words.iter().skip(1);
    loop {
        let word = words.next()?.to_str()?;
        if !word.starts_with('-') {
            return Some(word);
        }
        let name = word.strip_prefix("--")?;
        let (name, has_value) = name.split_once('=').map_or((name, false), |parts| (parts.0, true));
        let flag = parser.get_arguments().find(|flag| flag.get_long() == Some(name))?;
        if flag.get_action().takes_values() && !has_value {
            words.next();
        }
    }
}

/// The complaint, if the first operand is no command, no file, and does not look like a file's name.
fn unknown_command(parser: &clap::Command, words: &[OsString]) -> Option<String> {
    let word = first_operand(parser, words)?;
    let commands: Vec<&str> = parser.get_subcommands().map(clap::Command::get_name).chain(["help"]).collect();
    let path = Path::new(word);
    if commands.contains(&word) || word.contains(['.', '/', '\\']) || (path.exists() && !path.is_dir()) {
        return None;
    }
    let word = excerpt(word);
    // `evaluate` and `training` are longer than any slip of `eval` and `train`.
    let spelt_out = commands.iter().copied().find(|command| word.starts_with(command));
    let help = match near_miss(&word, commands.iter().copied()).or(spelt_out) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("the commands are {}", commands.join(", ")),
    };
    Some(format!("unknown command `{word}`, and no config file has that name; {help}\n"))
}

/// `ckpt-train completions`
pub(crate) fn print_completions(shell: Shell) -> Result<()> {
    let offered = |flag: Arg, used: bool| (used && !flag.is_hide_set()).then(|| flag.global(false));
    let mut program = with_own_flags(Args::command().mut_args(|flag| flag.global(false)), offered);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, PROGRAM, &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}
