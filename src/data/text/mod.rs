//! A plain text file, as ids in a temporary file.

mod alphabet;
mod codec;
mod file;
mod pieces;
mod rows;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::sync::Arc;

use self::alphabet::Alphabet;
pub(crate) use self::codec::Codec;
use self::file::TextFile;
pub(super) use self::pieces::first_piece;
pub(crate) use self::pieces::for_each_piece;
use self::rows::Span;
pub(crate) use self::tokenizer::TokenizerFile;
use super::footprint::{Allowance, Footprint, Need};
use super::input::{Inputs, STREAM_BYTES};
use super::labels::Labels;
use super::notices::Notices;
use super::reader::{Opened, Task};
use crate::config::{Config, Pretrained};
use crate::error::shown;
use crate::{Allocator, Error, Result};

/// The pages of the binary that a tokenizer leaves resident, with its built-in patterns.
pub(crate) const TOKENIZER_CODE: u64 = 4 << 20;

/// A model that comes with no vocabulary of its own takes the text's characters for one.
fn reads_characters(config: &Config) -> bool {
    config.model.kind.pretrained.is_none()
}

/// Every character of the files, so that none is unknown.
fn alphabet<'a>(files: impl Iterator<Item = &'a TextFile<'a>>, allowance: Allowance) -> Result<Labels> {
    let mut seen = Alphabet::new();
    for file in files {
        file.for_each_piece(|piece, _| {
            seen.add(piece);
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

/// All of a file's ids. With no `codec` they are only counted, as one for each character or byte.
fn whole_span(config: &Config, file: &TextFile, codec: Option<&Codec>, vocab: usize) -> Result<Span> {
    let ids = codec.map(|codec| file.encode(codec, vocab)).transpose()?;
    let count = match &ids {
        Some(ids) => ids.len / 4,
        None if reads_characters(config) => file.measure(|piece| piece.chars().count())?,
        // With room for a start token and the mark of a first word.
        None => file.measure(str::len)? + 2,
    };
    if count < 2 {
        return Err(Error::in_file(file.path(), "the text is too short: it needs two tokens or more"));
    }
    Ok(Span { ids: ids.map(Arc::new), first: 0, targets: count - 1 })
}

/// Takes the end of the text, in one piece: scattered rows would break the streams.
fn hold_out(train: &mut Span, fraction: f64) -> Result<Span, String> {
    let all = train.targets;
    let held = ((all as f64 * fraction).round() as u64).max(1);
    if held >= all {
        return Err(format!("data.validation_fraction = {fraction} leaves none of {all} tokens to train on"));
    }
    train.targets -= held;
    Ok(Span { ids: train.ids.clone(), first: train.targets, targets: held })
}

/// Bytes stand in for a missing tokenizer, unless that would feed trained weights nonsense.
fn check_tokenizer(config: &Config, pretrained: &Pretrained, notices: &Notices) -> Result<()> {
    if pretrained.tokenizer_file().is_some() || pretrained.vocab() == Some(codec::BYTES) {
        return Ok(());
    }
    if config.model.weights.is_some() {
        let cause = "`text` data needs the model's tokenizer.json, beside this file or the weights";
        return Err(Error::in_file(&pretrained.path, cause));
    }
    let architecture = shown(&pretrained.path);
    notices.push(format!("no tokenizer.json lies beside {architecture}, so each byte is a token"));
    Ok(())
}

pub(super) fn open(
    config: &Config,
    inputs: &Inputs,
    known: Option<Labels>,
    pretrained: Option<&Pretrained>,
    allowance: Allowance,
    notices: &Notices,
) -> Result<Opened> {
    if let Some(pretrained) = pretrained {
        check_tokenizer(config, pretrained, notices)?;
    }
    let tokenizer =
        pretrained.and_then(Pretrained::tokenizer_file).map(TokenizerFile::measure).transpose()?;
    let open_file = |input| TextFile::open(input, &config.data, notices);
    let train_file = open_file(&inputs.train)?;
    let validation_file = inputs.validation.as_ref().map(open_file).transpose()?;
    let mut labels = match known {
        Some(labels) => labels,
        None => alphabet(std::iter::once(&train_file).chain(&validation_file), allowance)?,
    };
    let vocab = labels.sizes()[0];

    let code = if tokenizer.is_some() { TOKENIZER_CODE } else { 0 };
    let codec_part = match &tokenizer {
        Some(tokenizer) => Need::Tokenizer.of(tokenizer.peak_bytes()),
        None if reads_characters(config) => Need::Vocabulary.of((size_of::<char>() * vocab) as u64),
        None => Need::Vocabulary.of(0),
    };
    if !labels.is_unread() && !allowance.admits(code + codec_part.bytes.get()) {
        labels = Labels::Unread { sizes: [vocab; 2], are_classes: false, bytes: labels.bytes() };
    }
    let codec = (!labels.is_unread()).then(|| Codec::open(config, &labels, tokenizer)).transpose()?;

    let mut train = whole_span(config, &train_file, codec.as_ref(), vocab)?;
    let validation = match (&validation_file, config.data.validation_fraction) {
        (Some(file), _) => Some(whole_span(config, file, codec.as_ref(), vocab)?),
        (None, Some(fraction)) if fraction > 0.0 => {
            Some(hold_out(&mut train, fraction).map_err(|cause| inputs.train.fault(cause))?)
        }
        (None, _) => None,
    };
    drop(codec);
    Allocator::release();

    let longest = validation.as_ref().map_or(0, |span| span.targets).max(train.targets);
    let length = config.data.max_length.min(longest.try_into().unwrap_or(usize::MAX));
    let footprint = Footprint {
        held: inputs.embedded_bytes() + code,
        reading: 4 * (length as u64 + 1),
        opening: STREAM_BYTES + Alphabet::BYTES + codec_part.bytes.get(),
        named_opening: vec![codec_part, Need::Tokenizer.of(code)],
        named_reading: Vec::new(),
    };
    Ok(Opened {
        train: train.into_reader(config),
        validation: validation.map(|span| span.into_reader(config)),
        task: Task::Text { vocab, length },
        labels,
        footprint,
    })
}
