//! Jinja as Transformers runs it.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::Formatter;

use crate::config::Date;

/// Deeper macros than any template has.
const RECURSION: usize = 100;
const WIDEST_INDENT: usize = 1024;

fn refusal(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

/// `date` is what `strftime_now` prints.
pub(super) fn environment(date: Date) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(RECURSION);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |cause: String| Err::<Value, _>(refusal(cause)));
    environment.add_function("strftime_now", move |pattern: String| {
        date.format(&pattern).map_err(|cause| refusal(format!("strftime_now: {cause}")))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    Ok(environment)
}

/// The same template, with Jinja's own line endings and with a plain block for each `generation` block.
pub(super) fn prepared(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut pieces = source.split("{%");
    let mut plain = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let tag = piece.split("%}").next().unwrap_or_default();
        plain += "{%";
        plain += &match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "with", 1),
            "endgeneration" => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.into(),
        };
    }
    plain
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes no HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Serde<[String; 2]>> = options.get("separators")?;
    let [comma, colon] = match separators {
        Some(Serde(given)) => given,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sorts = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let fault = |cause: serde_json::Error| refusal(format!("tojson: {cause}"));
    let write = |json: &dyn Fn(&mut Writer) -> serde_json::Result<()>| {
        let style =
            PythonFormatter { indent, comma: &comma, colon: &colon, is_ascii, depth: 0, is_empty: true };
        let mut writer = Writer::with_formatter(Vec::new(), style);
        json(&mut writer).map(|()| writer.into_inner()).map_err(fault)
    };
    let mut text = write(&|writer| value.serialize(writer))?;
    if sorts {
        let mut json: serde_json::Value = serde_json::from_slice(&text).map_err(fault)?;
        json.sort_all_objects();
        text = write(&|writer| json.serialize(writer))?;
    }
    Ok(String::from_utf8_lossy(&text).into())
}

type Writer<'a> = serde_json::Serializer<Vec<u8>, PythonFormatter<'a>>;

struct PythonFormatter<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    is_ascii: bool,
    depth: usize,
    /// Whether the innermost list or object has nothing in it so far.
    is_empty: bool,
}

impl PythonFormatter<'_> {
    fn new_line<W: ?Sized + io::Write>(&self, out: &mut W) -> io::Result<()> {
        self.indent
            .map_or(Ok(()), |indent| write!(out, "\n{}", " ".repeat(indent.min(WIDEST_INDENT) * self.depth)))
    }

    fn open<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        if self.depth == RECURSION {
            return Err(io::Error::other("the value is nested too deeply"));
        }
        self.depth += 1;
        self.is_empty = true;
        out.write_all(bracket)
    }

    fn begin_item<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.is_empty = false;
        out.write_all(if is_first { b"" } else { self.comma.as_bytes() })?;
        self.new_line(out)
    }

    fn close<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.is_empty) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for PythonFormatter<'_> {
    fn begin_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_item(out, is_first)
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_item(out, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.is_ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
