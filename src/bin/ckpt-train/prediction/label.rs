//! `ckpt-train predict`, for a classifier of texts: the likeliest classes of each.

use candle_core::DType;
use ckpt_train::{Batch, Bytes, Error, Model, Predictor, Result};

use super::inputs::{HELD_LINE_BYTES, Inputs, Text, head_bytes};
use super::ranking::Ranking;
use super::request::{Needs, Request};
use crate::data::{Arrangement, EncoderFile, Grid, Need};
use crate::terminal::output::note;

/// Texts that are classified together. A pass reads all the weights, so one at a time is slow.
const TEXTS_AT_ONCE: usize = 8;

/// `model` goes from ids and their mask to each text's logits.
pub(crate) fn label(request: &Request, inputs: Inputs, model: Model) -> Result<()> {
    let config = &request.config.data;
    let pretrained =
        request.pretrained.as_ref().ok_or_else(|| Error::Model("the model has no tokenizer".into()))?;
    let tokenizer = EncoderFile::measure(pretrained, config.max_length)?;
    let longest = tokenizer.most;
    let rows = TEXTS_AT_ONCE.min(config.batch_size);
    let [classes, _] = request.task.sizes();
    // A text's head is a string that doubles. A class takes its logit and its rank.
    let per_text = 2 * (head_bytes(longest) + HELD_LINE_BYTES) + 12 * longest + 4 * classes;
    let needs = Needs {
        named: vec![inputs.memory, Need::Tokenizer.of(tokenizer.peak_bytes())],
        buffers: Bytes::new(((rows + 1) * per_text + 16 * classes) as u64),
        remedy: Some("fewer or shorter texts at a time, with --set data.batch_size=1 or data.max_length=N"),
    };
    let largest = Batch::shaped(&vec![(DType::U32, vec![rows, longest]); 2])?;
    let remedy = if longest < pretrained.positions() { "; --set data.max_length=N allows more" } else { "" };
    request.answer(vec![(model, largest)], needs, |predictor, labels, answers| {
        let encoder = tokenizer.load()?;
        let read = |mut text: Text| {
            let (head, has_more) = text.head(head_bytes(longest))?;
            let shown = &text.shown;
            let (ids, is_cut) =
                encoder.encode(&head).map_err(|cause| Error::Input(format!("`{shown}`: {cause}")))?;
            if ids.is_empty() {
                return Err(Error::Input(format!("`{shown}` has no tokens, so it cannot be classified")));
            }
            if is_cut || has_more {
                note(format_args!("`{shown}` is cut to {} tokens{remedy}", ids.len()));
            }
            Ok((head, ids))
        };
        inputs.in_groups(rows, read, |texts| {
            let (heads, ids): (Vec<_>, _) = texts.into_iter().unzip();
            for (head, logits) in heads.iter().zip(logits(predictor, ids)?) {
                Ranking { logits: &logits, labels, top: request.top }.answer(head, answers)?;
            }
            Ok(answers.is_read())
        })
    })
}

fn logits(predictor: &Predictor, texts: Vec<Vec<u32>>) -> Result<Vec<Vec<f32>>> {
    let lengths: Vec<usize> = texts.iter().map(Vec::len).collect();
    let mut grid = Grid::new(Arrangement::RowMajor, &lengths, 0);
    for (row, ids) in texts.into_iter().enumerate() {
        grid.set_row(row, ids);
    }
    Ok(predictor.predict(&Batch::new(grid.with_mask(&lengths)?))?[0].to_vec2()?)
}
