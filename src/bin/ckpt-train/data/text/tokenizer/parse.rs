//! Builds a tokenizer straight from its file.
//!
//! The `tokenizers` crate's own loader first copies the model into three trees of JSON values, which takes
//! several times the tokenizer's memory.

use std::io::{BufReader, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Result, Tokenizer,
};

use super::census::Algorithm;
use crate::text::excerpt;

/// Padding and truncation are left out, since rows are cut from one long text.
#[derive(Deserialize)]
struct File<V> {
    version: Option<String>,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    model: Model<V>,
}

/// The fields of every kind of model.
#[derive(Deserialize)]
struct Model<V> {
    vocab: V,
    merges: Option<Vec<Merge>>,
    dropout: Option<f32>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge must be two tokens")]
pub(crate) enum Merge {
    Pair(String, String),
    /// With a space between the two.
    Joined(String),
}

impl Merge {
    /// `None` for the heading of a `merges.txt`, which some files have kept.
    fn into_pair(self) -> Option<Result<(String, String)>> {
        match self {
            Self::Pair(left, right) => Some(Ok((left, right))),
            Self::Joined(line) if line.starts_with("#version") => None,
            Self::Joined(line) => Some(match line.split_once(' ') {
                Some((left, right)) if !right.contains(' ') => Ok((left.into(), right.into())),
                _ => Err(format!("the merge `{}` is not two tokens", excerpt(&line)).into()),
            }),
        }
    }
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| format!("its model has no `{name}`").into())
}

fn bpe(model: Model<Vocab>) -> Result<ModelWrapper> {
    let merges = required(model.merges, "merges")?.into_iter().filter_map(Merge::into_pair);
    let mut builder = BPE::builder()
        .vocab_and_merges(model.vocab, merges.collect::<Result<_>>()?)
        // The cache of words can reach 80 MB, and outlives the tokenizer.
        .cache_capacity(0)
        .fuse_unk(model.fuse_unk.unwrap_or(false))
        .byte_fallback(model.byte_fallback.unwrap_or(false))
        .ignore_merges(model.ignore_merges.unwrap_or(false));
    if let Some(dropout) = model.dropout {
        builder = builder.dropout(dropout);
    }
    if let Some(token) = model.unk_token {
        builder = builder.unk_token(token);
    }
    if let Some(prefix) = model.continuing_subword_prefix {
        builder = builder.continuing_subword_prefix(prefix);
    }
    if let Some(suffix) = model.end_of_word_suffix {
        builder = builder.end_of_word_suffix(suffix);
    }
    Ok(builder.build()?.into())
}

fn unigram(model: Model<Vec<(String, f64)>>) -> Result<ModelWrapper> {
    let mut unigram = Unigram::from(model.vocab, model.unk_id, model.byte_fallback.unwrap_or(false))?;
    unigram.resize_cache(0);
    Ok(unigram.into())
}

fn word_piece(model: Model<Vocab>) -> Result<ModelWrapper> {
    let builder = WordPiece::builder()
        .vocab(model.vocab)
        .unk_token(required(model.unk_token, "unk_token")?)
        .continuing_subword_prefix(required(model.continuing_subword_prefix, "continuing_subword_prefix")?)
        .max_input_chars_per_word(required(model.max_input_chars_per_word, "max_input_chars_per_word")?);
    Ok(builder.build()?.into())
}

fn word_level(model: Model<Vocab>) -> Result<ModelWrapper> {
    let builder = WordLevel::builder().vocab(model.vocab).unk_token(required(model.unk_token, "unk_token")?);
    Ok(builder.build()?.into())
}

fn assemble<V: DeserializeOwned>(
    source: &mut dyn Read,
    build: fn(Model<V>) -> Result<ModelWrapper>,
) -> Result<Tokenizer> {
    let file: File<V> = serde_json::from_reader(BufReader::new(source))?;
    if let Some(version) = file.version.filter(|version| version != "1.0") {
        return Err(format!("its version is `{}`, and only 1.0 is known", excerpt(&version)).into());
    }
    let mut tokenizer = Tokenizer::new(build(file.model)?);
    tokenizer.with_normalizer(file.normalizer)?;
    tokenizer.with_pre_tokenizer(file.pre_tokenizer);
    tokenizer.with_post_processor(file.post_processor);
    tokenizer.with_decoder(file.decoder);
    tokenizer.add_tokens(file.added_tokens)?;
    Ok(tokenizer)
}

pub(super) fn parse(source: &mut dyn Read, kind: Algorithm) -> Result<Tokenizer> {
    match kind {
        Algorithm::Bpe => assemble(source, bpe),
        Algorithm::Unigram => assemble(source, unigram),
        Algorithm::WordPiece => assemble(source, word_piece),
        Algorithm::WordLevel => assemble(source, word_level),
    }
}
