//! Running text, as ids in a temporary file.

mod alphabet;
mod codec;
mod documents;
mod file;
mod pieces;
mod rows;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::sync::Arc;

use ckpt_train::{Allocator, Error, Result};

use self::alphabet::Alphabet;
pub(crate) use self::codec::Codec;
use self::documents::Documents;
use self::file::Piece;
pub(super) use self::pieces::first_piece;
pub(crate) use self::pieces::for_each_piece;
use self::rows::IdRun;
pub(super) use self::tokenizer::Placed;
pub(crate) use self::tokenizer::{Merge, TokenizerFile, TokenizerSettings};
use super::files::input::{STREAM_BYTES, Scratch};
use super::footprint::{Allowance, Footprint, Need};
use super::labels::Labels;
use super::reader::{Opened, Opening, Task};
use super::splits::Splits;
use crate::config::{Config, Pretrained};
use crate::terminal::output::note_once;
use crate::text::{on_line, shown};

/// The pages of the binary that a tokenizer leaves resident, with its built-in patterns.
pub(crate) const TOKENIZER_CODE: u64 = 4 << 20;

/// What parts two documents if the model has no end token.
const BLANK_LINE: &str = "\n\n";

/// A model that comes with no vocabulary of its own takes the text's characters for one.
fn reads_characters(config: &Config) -> bool {
    config.model.kind.pretrained.is_none()
}

/// Every character of the files, so that none is unknown.
fn alphabet(files: &Splits<Documents>, allowance: Allowance) -> Result<Labels> {
    let mut seen = Alphabet::new();
    for documents in files.iter() {
        documents.for_each_piece(&mut |piece, follows_another| {
            if follows_another {
                seen.add(BLANK_LINE);
            }
            seen.add(piece.text);
            Ok(())
        })?;
    }
    let count = seen.characters().count();
    let bytes = seen.characters().map(char::len_utf8).sum();
    if !allowance.admits((bytes + size_of::<char>() * count) as u64) {
        return Ok(Labels::Unread { sizes: [count; 2], are_classes: false, bytes: bytes as u64 });
    }
    let mut alphabet = String::with_capacity(bytes);
    alphabet.extend(seen.characters());
    Ok(Labels::Characters { alphabet })
}

/// Turns documents into ids.
struct Spooler<'a> {
    config: &'a Config,
    /// Absent if the budget has no room for it. Ids are then only counted, as one for each character or byte.
    codec: Option<Codec>,
    vocab: usize,
    /// What goes between two documents, if the model has such a token.
    end: Option<u32>,
    /// An upper bound on what parsing a row has taken.
    parsing_bytes: u64,
}

impl Spooler<'_> {
    fn spool(&mut self, documents: &Documents) -> Result<IdRun> {
        let mut scratch = Scratch::new()?;
        let mut count = 0;
        let mut before = None;
        let parsing_bytes = documents.for_each_piece(&mut |piece, follows_another| {
            let Some(codec) = &self.codec else {
                let length =
                    if reads_characters(self.config) { piece.text.chars().count() } else { piece.text.len() };
                // With room for a start token, the mark of a first word, and what parts two documents.
                count += length as u64 + 2 * u64::from(piece.is_first) + 2 * u64::from(follows_another);
                return Ok(());
            };
            let mut ids = match self.end {
                _ if !follows_another => Vec::new(),
                Some(end) => vec![end],
                None => self.encode(codec, Piece { text: BLANK_LINE, ..piece }, before)?,
            };
            ids.extend(self.encode(codec, piece, before.filter(|_| !piece.is_first))?);
            before = piece.text.chars().next_back();
            count += ids.len() as u64;
            ids.iter().try_for_each(|id| scratch.write(&id.to_le_bytes()))
        })?;
        self.parsing_bytes = self.parsing_bytes.max(parsing_bytes);
        if count < 2 {
            return Err(documents.input.fault("the text is too short: it needs two tokens or more"));
        }
        Ok(IdRun { ids: Arc::new(scratch.finish()?), first: 0, targets: count - 1 })
    }

    fn encode(&self, codec: &Codec, piece: Piece, before: Option<char>) -> Result<Vec<u32>> {
        codec.encode(piece.text, before, self.vocab).map_err(|cause| {
            let fails = |text| codec.encode(text, before, self.vocab).is_err();
            let culprit = piece.text.split_inclusive('\n').position(fails).filter(|_| !piece.is_in_row);
            on_line(piece.path, piece.line + culprit.unwrap_or(0) as u64, cause)
        })
    }
}

/// Takes the end of the text, in one piece: scattered rows would break the streams.
fn hold_out(train: &mut IdRun, fraction: f64) -> Result<IdRun, String> {
    let all = train.targets;
    let held = ((all as f64 * fraction).round() as u64).max(1);
    if held >= all {
        return Err(format!("data.validation_fraction = {fraction} leaves none of {all} tokens to train on"));
    }
    train.targets -= held;
    Ok(IdRun { ids: train.ids.clone(), first: train.targets, targets: held })
}

/// Bytes stand in for a missing tokenizer, unless that would feed trained weights nonsense.
pub(super) fn check_tokenizer(config: &Config, pretrained: &Pretrained) -> Result<()> {
    if pretrained.tokenizer_file().is_some() {
        return Ok(());
    }
    let other = ["tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json"];
    if let Some(file) =
        other.map(|name| pretrained.path.with_file_name(name)).iter().find(|file| file.is_file())
    {
        let cause = "only a tokenizer.json can be read; Transformers writes one with \
                     AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)";
        return Err(Error::in_file(file, cause));
    }
    if pretrained.vocab() == Some(codec::BYTES) {
        return Ok(());
    }
    if config.model.weights.is_some() {
        let kind = config.data.kind;
        let cause =
            format!("`{kind}` data needs the model's tokenizer.json, beside this file or the weights");
        return Err(Error::in_file(&pretrained.path, cause));
    }
    let architecture = shown(&pretrained.path);
    note_once(format!("no tokenizer.json lies beside {architecture}, so each byte is a token"));
    Ok(())
}

pub(super) fn open(Opening { config, inputs, saved, pretrained, allowance, .. }: Opening) -> Result<Opened> {
    if let Some(pretrained) = pretrained {
        check_tokenizer(config, pretrained)?;
    }
    let tokenizer = pretrained.map_or(Ok(None), TokenizerFile::of)?;
    // A plan that leaves the tokenizer no room is refused anyway.
    let loaded = tokenizer.as_ref().map(|file| TOKENIZER_CODE + file.peak_bytes());
    let rest = allowance.less(loaded.filter(|&bytes| allowance.admits(bytes)).unwrap_or(0));
    let files = inputs.as_ref().map(|input| Documents::open(input, &config.data, rest));
    let mut labels = saved.map_or_else(|| alphabet(&files, allowance), Ok)?;
    let vocab = labels.sizes()[0];

    let code = if tokenizer.is_some() { TOKENIZER_CODE } else { 0 };
    let codec_part = match &tokenizer {
        Some(tokenizer) => Need::Tokenizer.of(tokenizer.peak_bytes()),
        None if reads_characters(config) => Need::Vocabulary.of((size_of::<char>() * vocab) as u64),
        None => Need::Vocabulary.of(0),
    };
    if !allowance.admits(code + codec_part.bytes.get()) || !files.iter().all(Documents::is_in_order) {
        labels = labels.unread();
    }
    let codec = (!labels.is_unread()).then(|| Codec::open(config, &labels, tokenizer)).transpose()?;

    let start: Arc<[u32]> = codec.as_ref().map_or(&[][..], Codec::start).into();
    let end = pretrained.and_then(|model| model.end_ids().into_iter().find(|&id| (id as usize) < vocab));
    let mut spooler = Spooler { config, codec, vocab, end, parsing_bytes: 0 };

    let mut runs = files.as_ref().try_map(|documents| spooler.spool(documents))?;
    if let (None, Some(fraction)) = (&runs.validation, config.data.validation_fraction)
        && fraction > 0.0
    {
        runs.validation =
            Some(hold_out(&mut runs.train, fraction).map_err(|cause| inputs.train.fault(cause))?);
    }
    let Spooler { codec, parsing_bytes, .. } = spooler;
    drop(codec);
    Allocator::release();

    let longest = runs.iter().map(|run| run.targets).fold(0, u64::max);
    let length = config.data.max_length.min(longest.try_into().unwrap_or(usize::MAX));
    let listing_bytes = files.iter().map(|documents| documents.listing_bytes).fold(0, u64::max);
    let footprint = Footprint {
        held: code,
        reading: 8 * (length as u64 + 1),
        opening: STREAM_BYTES + Alphabet::BYTES + codec_part.bytes.get() + parsing_bytes + listing_bytes,
        named_opening: vec![
            codec_part,
            Need::Tokenizer.of(code),
            Need::LongRows.of(parsing_bytes),
            Need::TextFiles.of(listing_bytes),
        ],
        named_reading: Vec::new(),
    };
    let readers = runs.map(|run| run.into_reader(config, start.clone()));
    Ok(Opened::new(readers, Task::Text { vocab, length }, labels, footprint))
}
