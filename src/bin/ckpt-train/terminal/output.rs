//! Results go to standard output, and everything else to standard error.
//!
//! All printing passes through here, since any of it may quote a user's file or a file's name. What a
//! terminal would obey is written as an escape.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use ckpt_train::{Error, Notices, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::ProgressBar;
use serde::Serialize;

/// C0 and C1 controls, DEL, and the characters that reorder a line.
fn is_obeyed(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with an escape for each character that a terminal would obey, but for those in `kept`.
fn escaped(text: impl Display, kept: &str) -> String {
    let text = text.to_string();
    let needs_escape = |character| is_obeyed(character) && !kept.contains(character);
    let escape = |c: char| if needs_escape(c) { c.escape_default().to_string() } else { c.into() };
    // The budget has room for one copy of a long text.
    if text.contains(needs_escape) { text.chars().map(escape).collect() } else { text }
}

/// `text`, made safe for a terminal. Its line ends and tabs stay.
pub(crate) fn printable(text: impl Display) -> String {
    escaped(text, "\n\t")
}

/// A name, made safe for a terminal and kept to one line.
pub(crate) fn one_line(name: impl Display) -> String {
    escaped(name, "")
}

/// Of several processes, all but the first are muted.
static IS_MUTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn mute(is_muted: bool) {
    IS_MUTED.store(is_muted, Relaxed);
}

pub(super) fn is_muted() -> bool {
    IS_MUTED.load(Relaxed)
}

/// The progress bar that is being shown, which lines go above.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub(super) fn set_bar(bar: Option<ProgressBar>) {
    *BAR.lock().unwrap_or_else(PoisonError::into_inner) = bar;
}

/// A line on standard error. Nobody is left to tell if that fails.
pub(crate) fn say(line: impl Display) {
    let line = printable(line);
    let bar = BAR.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match bar {
        _ if is_muted() => {}
        Some(bar) => bar.println(line),
        None => _ = io::stderr().write_all((line + "\n").as_bytes()),
    }
}

/// Something that the user should hear of, but that stops nothing.
pub(crate) fn note(notice: impl Display) {
    say(format_args!("note: {notice}"));
}

pub(crate) fn warn(warning: impl Display) {
    say(format_args!("warning: {warning}"));
}

thread_local! {
    /// The latest notices of [`note_once`].
    pub(crate) static NOTED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// As [`note`], for what may be found again, as when one file is both the training and the validation data.
pub(crate) fn note_once(notice: impl Display) {
    const REMEMBERED: usize = 64;
    let notice = notice.to_string();
    NOTED.with_borrow_mut(|noted| {
        if !noted.contains(&notice) {
            note(&notice);
            noted.drain(..noted.len().saturating_sub(REMEMBERED));
            noted.push(notice);
        }
    });
}

/// Where the library's notices go.
pub(crate) fn notices() -> Notices {
    Notices::new(|notice| note_once(notice))
}

/// A line on standard output.
pub(crate) fn print(text: impl Display) -> Result<()> {
    print_part(format_args!("{text}\n")).map(drop)
}

/// Text on standard output, at once and with no line end added. False once nobody is reading.
pub(crate) fn print_part(text: impl Display) -> Result<bool> {
    write_out(|out| out.write_all(printable(text).as_bytes()))
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    write_out(|out| write_json(out, value).and_then(|()| writeln!(out))).map(drop)
}

/// False once nobody is reading: a reader that has had enough, such as `head`, is no error.
pub(crate) fn write_out(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    if is_muted() {
        return Ok(false);
    }
    // A piece at a time, since the budget covers this too.
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).map_err(Error::io(Path::new("standard output"))),
    }
}

/// JSON itself escapes only C0.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        fragment.chars().try_for_each(|character| match is_obeyed(character) {
            true => write!(out, "\\u{:04x}", u32::from(character)),
            false => out.write_all(character.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}

/// Compact JSON that is safe for a terminal, and reads back exactly.
pub(crate) fn write_json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, TerminalSafe))?)
}

/// A plain table, whose `figures` columns are aligned on the right.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    figures: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    wide_table(header.map(String::from).into(), figures, rows.into_iter().map(Vec::from).collect())
}

/// As [`table`], with any number of columns.
pub(crate) fn wide_table(header: Vec<String>, figures: &[usize], rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    // Escaped before the columns are measured.
    let rows = rows.into_iter().map(|cells| cells.into_iter().map(one_line));
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        if figures.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODD: &str = "é\u{1b}[2J\r\u{7f}\u{9b}\u{202e}\u{2066}\t\n";

    #[test]
    fn what_a_terminal_obeys_is_escaped() {
        assert_eq!(printable(ODD), "é\\u{1b}[2J\\r\\u{7f}\\u{9b}\\u{202e}\\u{2066}\t\n");
        assert_eq!(
            table(["name"], &[], [[ODD.into()]]).chars().filter(|&c| is_obeyed(c)).collect::<String>(),
            "\n"
        );
    }

    #[test]
    fn json_is_escaped_and_reads_back_exactly() {
        let mut json = Vec::new();
        write_json(&mut json, &[ODD]).unwrap();
        assert!(!str::from_utf8(&json).unwrap().contains(is_obeyed));
        assert_eq!(serde_json::from_slice::<[String; 1]>(&json).unwrap(), [ODD]);
    }
}
