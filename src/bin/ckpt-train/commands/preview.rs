//! `ckpt-train preview`

use std::path::Path;

use ckpt_train::{Error, Result};
use serde_json::json;

use crate::args::Flags;
use crate::config::DataKind;
use crate::data::{self, Allowance, Codec, Rendered};
use crate::job::defaults;
use crate::terminal::output::{print, say, write_json, write_out};

const MARKS: [char; 2] = ['⟦', '⟧'];

pub(crate) fn run(path: &Path, rows: usize, flags: &Flags) -> Result<()> {
    let config = defaults::load(path, flags)?;
    if config.data.kind != DataKind::Chat {
        let kind = config.data.kind;
        return Err(Error::in_file(path, format!("`preview` shows `chat` data, and data.kind is `{kind}`")));
    }

    let mut count = 0;
    let outcome =
        data::preview(&config, rows, Allowance::new(config.plan.budget(), true), &mut |rendered, codec| {
            count += 1;
            let text = marked(rendered, codec)?;
            let Rendered { line, row, dropped } = rendered;
            let dropped = dropped.map(|why| why.describe(&config.data));
            if flags.json {
                let row = json!({
                    "line": line, "ids": row.ids, "is_target": row.is_target, "text": text,
                    "truncated": row.is_cut, "dropped": dropped,
                });
                let before: &[u8] = if count == 1 { br#"{"rows":["# } else { b"," };
                return write_out(|out| out.write_all(before).and_then(|()| write_json(out, &row))).map(drop);
            }
            if count == 1 {
                say(format_args!("Targets are between {} and {}.\n", MARKS[0], MARKS[1]));
            }
            let targets = row.is_target.iter().filter(|&&is_target| is_target).count();
            let fate = match dropped {
                Some(why) => format!("; dropped, as a row {why}"),
                None if row.is_cut => "; truncated".into(),
                None => String::new(),
            };
            print(format_args!(
                "--- line {line}: {} tokens, {targets} of them targets{fate}\n{text}",
                row.ids.len()
            ))
        });
    if flags.json && count > 0 {
        print("]}")?;
    }
    outcome
}

/// The row's ids as text again, so that what is shown is what the model reads.
fn marked(Rendered { row, .. }: &Rendered, codec: &Codec) -> Result<String> {
    let mut decode = codec.decoder();
    let mut text = String::new();
    let mut is_open = false;
    for (&id, &is_target) in row.ids.iter().zip(&row.is_target) {
        if is_target != is_open {
            text.push(MARKS[usize::from(is_open)]);
            is_open = is_target;
        }
        text += &decode(id)?;
    }
    text.extend(is_open.then_some(MARKS[1]));
    Ok(text)
}
