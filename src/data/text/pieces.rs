//! A text in pieces of bounded size, however long its lines are.

use std::io::Read;
use std::path::Path;

use encoding_rs::Encoding;

use crate::text::{decoded, on_line};
use crate::{Error, Result};

/// What is read at a time.
pub(super) const PIECE_BYTES: usize = 8 << 10;
/// With what the piece before left over.
pub(super) const LONGEST_PIECE: usize = 2 * PIECE_BYTES;

/// Calls `visit` with each piece of a text as UTF-8, and the line that it starts on. `path` is for messages.
pub(crate) fn for_each_piece(
    path: &Path,
    source: impl Read,
    encoding: &'static Encoding,
    mut visit: impl FnMut(&str, u64) -> Result<()>,
) -> Result<()> {
    let count_lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
    let mut reader = decoded(source, encoding);
    let mut bytes = Vec::new();
    let mut line = 1;
    loop {
        let read = reader.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut bytes);
        let fresh = read.map_err(|cause| Error::in_file(path, cause))?;
        if bytes.is_empty() {
            return Ok(());
        }
        let end = if fresh < PIECE_BYTES { bytes.len() } else { cut(&bytes) };
        let piece = str::from_utf8(&bytes[..end]).map_err(|error| {
            let (good, bad) = bytes.split_at(error.valid_up_to());
            let cause = format!("byte {:#04x} is not UTF-8; set data.encoding", bad[0]);
            on_line(path, line + count_lines(good), cause)
        })?;
        visit(piece, line)?;
        line += count_lines(piece.as_bytes());
        bytes.drain(..end);
    }
}

/// The start of a text, for a reader that may need no more of it.
pub(in crate::data) fn first_piece(text: &str) -> &str {
    const BYTES: usize = 2 << 10;
    if text.len() <= BYTES { text } else { &text[..cut(&text.as_bytes()[..BYTES])] }
}

/// A place in the second half that no token is likely to span: before a lone space, or else after a
/// line, or else between any two characters.
pub(super) fn cut(bytes: &[u8]) -> usize {
    let solid = |at: usize| !bytes[at].is_ascii_whitespace();
    let last = |suits: &dyn Fn(usize) -> bool| (bytes.len() / 2..bytes.len() - 1).rev().find(|&at| suits(at));
    last(&|at| bytes[at] == b' ' && solid(at - 1) && solid(at + 1))
        .or_else(|| last(&|at| bytes[at - 1] == b'\n' && solid(at)))
        .or_else(|| last(&|at| bytes[at] & 0xc0 != 0x80 && bytes[at] != b'\n'))
        .unwrap_or(bytes.len() - 1)
}
