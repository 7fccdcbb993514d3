//! `ckpt-train predict`, for a classifier of texts: the likeliest classes of each.

use candle_core::DType;
use ckpt_train::{Batch, Bytes, Error, Model, Result};

use super::inputs::{HELD_LINE_BYTES, Inputs, head_bytes};
use super::ranking::Ranking;
use super::request::{Loaded, Needs, Request};
use crate::data::{Arrangement, Encoder, EncoderFile, Grid, Need};
use crate::terminal::output::note;

/// Texts that are classified together. A pass reads all the weights, so one at a time is slow.
const TEXTS_AT_ONCE: usize = 8;

/// A text that waits for its answer.
struct Question {
    /// As much of it as was looked at.
    text: String,
    ids: Vec<u32>,
}

struct Labeller<'a> {
    request: &'a Request<'a>,
    encoder: Encoder,
    rows: usize,
    /// In tokens, and whether the model has positions for more.
    longest: usize,
    has_more_positions: bool,
}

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
    let mut loaded = request.load(vec![(model, largest)], needs)?;

    let has_more_positions = longest < pretrained.positions();
    let labeller = Labeller { request, encoder: tokenizer.load()?, rows, longest, has_more_positions };
    let outcome = labeller.answer_all(&mut loaded, inputs);
    loaded.answers.finish(outcome, loaded.predictor.peak())
}

impl Labeller<'_> {
    fn answer_all(&self, loaded: &mut Loaded, mut inputs: Inputs) -> Result<()> {
        let mut waiting = Vec::new();
        while loaded.answers.is_read() {
            match self.next_question(&mut inputs) {
                Ok(Some(question)) => waiting.push(question),
                // The texts before a bad one still get their answers.
                end => return self.answer(loaded, &waiting).and(end.map(drop)),
            }
            // Someone who types gets an answer to each line.
            if waiting.len() == self.rows || !inputs.has_arrived() {
                self.answer(loaded, &std::mem::take(&mut waiting))?;
            }
        }
        Ok(())
    }

    fn next_question(&self, inputs: &mut Inputs) -> Result<Option<Question>> {
        let Some(line) = inputs.next()? else { return Ok(None) };
        let mut whole = line.into_text()?;
        let (text, has_more) = whole.head(head_bytes(self.longest))?;
        let shown = &whole.shown;
        let (ids, is_cut) =
            self.encoder.encode(&text).map_err(|cause| Error::Input(format!("`{shown}`: {cause}")))?;
        if ids.is_empty() {
            return Err(Error::Input(format!("`{shown}` has no tokens, so it cannot be classified")));
        }
        if is_cut || has_more {
            let remedy = if self.has_more_positions { "; --set data.max_length=N allows more" } else { "" };
            note(format_args!("`{shown}` is cut to {} tokens{remedy}", ids.len()));
        }
        Ok(Some(Question { text, ids }))
    }

    fn answer(&self, loaded: &mut Loaded, questions: &[Question]) -> Result<()> {
        if questions.is_empty() {
            return Ok(());
        }
        let Loaded { predictor, labels, answers } = loaded;
        let lengths: Vec<usize> = questions.iter().map(|question| question.ids.len()).collect();
        let mut ids = Grid::new(Arrangement::RowMajor, &lengths, 0);
        for (row, question) in questions.iter().enumerate() {
            ids.set_row(row, question.ids.iter().copied());
        }
        let outputs = predictor.predict(&Batch::new(ids.with_mask(&lengths)?))?;
        for (question, logits) in questions.iter().zip(outputs[0].to_vec2()?) {
            Ranking { logits: &logits, labels, top: self.request.top }.answer(&question.text, answers)?;
        }
        Ok(())
    }
}
