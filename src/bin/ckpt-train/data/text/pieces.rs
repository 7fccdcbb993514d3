//! A text in pieces of bounded size, however long its lines are.

use std::io::Read;
use std::path::Path;

use ckpt_train::Result;

use crate::text::{on_line, read_fault};

/// What is read at a time.
pub(super) const PIECE_BYTES: usize = 8 << 10;
/// With what the piece before left over.
pub(super) const LONGEST_PIECE: usize = 2 * PIECE_BYTES;

/// Calls `visit` with each piece of a text that is valid UTF-8, and the line that it starts on. `path` is for messages.
pub(crate) fn for_each_piece(
    path: &Path,
    mut reader: impl Read,
    mut visit: impl FnMut(&str, u64) -> Result<()>,
) -> Result<()> {
    let mut bytes = Vec::new();
    let mut line = 1;
    loop {
        let read = reader.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut bytes);
        let fresh = read.map_err(|cause| read_fault(path, cause))?;
        if bytes.is_empty() {
            return Ok(());
        }
        let end = if fresh < PIECE_BYTES { bytes.len() } else { cut(&bytes) };
        let piece = str::from_utf8(&bytes[..end]).map_err(|error| on_line(path, line, error))?;
        visit(piece, line)?;
        line += piece.matches('\n').count() as u64;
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
