//! Text as a cell of CSV, which a spreadsheet reads back as text.

use csv_core::{QuoteStyle, Writer, WriterBuilder};

use crate::terminal::output::printable;

/// More white space than this at a cell's start is not held back to see what follows it.
const MOST_HELD_BYTES: usize = 4096;

/// Whether a spreadsheet could take a cell with this start for a formula, quoted or not.
fn starts_a_formula(start: &str) -> bool {
    // Some spreadsheets trim a cell first, and some take the full-width signs.
    start.starts_with('\t') || start.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}

/// A cell that is written a piece at a time. It is always quoted, since what is still to come may need that.
pub(super) struct Cell {
    /// The white space that it starts with. `None` once its start has been written.
    held: Option<String>,
    writer: Writer,
}

impl Cell {
    pub(super) fn new() -> Self {
        Self {
            held: Some(String::new()),
            writer: WriterBuilder::new().quote_style(QuoteStyle::Always).build(),
        }
    }

    pub(super) fn whole(text: &str) -> String {
        let mut cell = Self::new();
        cell.add(text) + &cell.end()
    }

    /// What to write for the next piece of its text.
    pub(super) fn add(&mut self, piece: &str) -> String {
        let piece = printable(piece);
        let Some(held) = self.held.take() else { return self.quoted(&piece) };
        let start = held + &piece;
        let is_blank = start.trim_start().is_empty();
        if is_blank && start.len() <= MOST_HELD_BYTES {
            self.held = Some(start);
            return String::new();
        }
        let guard = if is_blank || starts_a_formula(&start) { "'" } else { "" };
        self.quoted(&format!("{guard}{start}"))
    }

    /// What to write last.
    pub(super) fn end(mut self) -> String {
        let blank = self.held.take().unwrap_or_default();
        let text = self.quoted(&blank);
        let mut end = [0; 2];
        let (_, written) = self.writer.finish(&mut end);
        text + &String::from_utf8_lossy(&end[..written])
    }

    fn quoted(&mut self, piece: &str) -> String {
        // Room for the opening quote, and for each byte twice.
        let mut bytes = vec![0; 1 + 2 * piece.len()];
        let (_, _, written) = self.writer.field(piece.as_bytes(), &mut bytes);
        String::from_utf8_lossy(&bytes[..written]).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_wherever_it_is_cut() {
        let cases = [
            ("", r#""""#),
            ("  ", r#""  ""#),
            ("a = \"b\",\nc", "\"a = \"\"b\"\",\nc\""),
            ("=1+1", r#""'=1+1""#),
            (" \n@SUM(A1)", "\"' \n@SUM(A1)\""),
            ("-2", r#""'-2""#),
            ("+x", r#""'+x""#),
            ("＝1", r#""'＝1""#),
            ("\tx", "\"'\tx\""),
            ("\r=1\u{1b}", r#""\r=1\u{1b}""#),
        ];
        for (text, expected) in cases {
            assert_eq!(Cell::whole(text), expected);
            let mut cell = Cell::new();
            let pieces: String = text.split_inclusive(|_| true).map(|piece| cell.add(piece)).collect();
            assert_eq!(pieces + &cell.end(), expected);
        }
        assert!(Cell::new().add(&" ".repeat(MOST_HELD_BYTES + 1)).starts_with("\"' "));
    }
}
