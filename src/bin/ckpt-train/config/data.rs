//! The `[data]` section.

use ckpt_train::Result;
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::date::Date;
use super::kinds::{DataKind, Example, KindSpec};
use super::limits;
use super::pretrained::preprocessing::Resize;
use super::pretrained::{Framing, Interpolation, Preprocessing};
use super::settings::Settings;
use super::value::{Given, array, choice, finite, flag, fraction, one_or, path_or, positive, text, whole};

/// What a text is split into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Tokens {
    Words,
    #[serde(alias = "chars")]
    Characters,
}

/// What becomes of a row that is longer than `max_length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum TooLong {
    Truncate,
    Drop,
}

/// Which of a conversation's tokens are targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LossOn {
    Answers,
    All,
}

/// A column of a table, or a field of a JSON line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub(crate) enum Column {
    /// Counted from 1.
    Number(usize),
    Name(String),
}

/// `[data]`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct DataConfig {
    pub(crate) kind: DataKind,
    /// An absolute path, or `sample:NAME`. Only synthetic data may lack it.
    pub(crate) train: Option<String>,
    pub(crate) validation: Option<String>,
    pub(crate) validation_fraction: Option<f64>,
    pub(crate) batch_size: usize,
    pub(crate) shuffle: bool,

    /// Height, then width.
    pub(crate) image_size: Option<[usize; 2]>,
    /// This and the next two, `mean` and `std` are read through [`Self::preprocessing`].
    pub(crate) resize: Option<Resize>,
    pub(crate) crop_fraction: Option<f64>,
    pub(crate) interpolation: Option<Interpolation>,
    pub(crate) augment: bool,
    mean: Option<[f32; 3]>,
    std: Option<[f32; 3]>,

    /// In tokens, a target's end id included.
    pub(crate) max_length: usize,
    pub(crate) too_long: TooLong,
    pub(crate) tokens: Tokens,
    pub(crate) bucket: bool,

    /// The source's and the target's, or the text's and the label's. This and the keys below are found from the file when absent.
    pub(crate) columns: Option<[Column; 2]>,
    pub(crate) header: Option<bool>,
    pub(crate) delimiter: Option<char>,
    pub(crate) quoted: Option<bool>,
    /// A label that `encoding_rs` knows.
    pub(crate) encoding: Option<String>,

    pub(crate) loss_on: LossOn,
    /// What a chat template takes for today.
    pub(crate) date: Option<Date>,
}

impl DataConfig {
    pub(super) fn read(settings: &Settings, model: KindSpec) -> Result<Self> {
        let kind = Self::read_kind(settings, model)?;
        let train = settings.get("data.train", path_or("sample:"))?;
        if train.is_none() && kind != DataKind::Synthetic {
            let cause =
                format!("data.train is missing; `{kind}` data needs it to name the training examples");
            return Err(settings.blame(&["data.kind"], cause));
        }
        let narrow = |channels: [f64; 3]| channels.map(|value| value as f32);
        // What stays unset is left to the weights.
        let usual = (model.example != Example::Image).then_some(Preprocessing::IMAGENET);
        Ok(Self {
            kind,
            train,
            validation: settings.get("data.validation", path_or("sample:"))?,
            validation_fraction: settings.get("data.validation_fraction", fraction)?,
            batch_size: settings.get("data.batch_size", whole(1..=limits::BATCH_SIZE))?.unwrap_or(32),
            shuffle: settings.get("data.shuffle", flag)?.unwrap_or(true),
            image_size: settings.get("data.image_size", one_or(whole(1..=limits::IMAGE_SIDE)))?,
            resize: settings.get("data.resize", choice)?.or(usual.map(|_| Resize::Stretch)),
            crop_fraction: settings.get("data.crop_fraction", crop_fraction)?,
            interpolation: settings.get("data.interpolation", choice)?,
            augment: settings.get("data.augment", flag)?.unwrap_or(false),
            mean: settings.get("data.mean", one_or(finite))?.map(narrow).or(usual.map(|usual| usual.mean)),
            std: settings.get("data.std", one_or(positive))?.map(narrow).or(usual.map(|usual| usual.std)),
            max_length: settings
                .get("data.max_length", whole(1..=limits::SEQUENCE_LENGTH))?
                .unwrap_or(kind.usual_length(model.example)),
            too_long: settings.get("data.too_long", choice)?.unwrap_or(TooLong::Truncate),
            tokens: settings.get("data.tokens", choice)?.unwrap_or(Tokens::Words),
            bucket: settings.get("data.bucket", flag)?.unwrap_or(false),
            columns: settings.get("data.columns", array(column))?,
            header: settings.get("data.header", flag)?,
            delimiter: settings.get("data.delimiter", delimiter)?,
            quoted: settings.get("data.quoted", flag)?,
            encoding: settings.get("data.encoding", encoding)?,
            loss_on: settings.get("data.loss_on", choice)?.unwrap_or(LossOn::Answers),
            date: settings.get("data.date", Date::read)?,
        })
    }

    /// How images are prepared: as this section says, and otherwise as the weights have `asked`.
    pub(crate) fn preprocessing(&self, asked: Option<Preprocessing>) -> Preprocessing {
        let asked = asked.unwrap_or(Preprocessing::IMAGENET);
        let resize = self.resize.unwrap_or(asked.framing.resize());
        let fraction = self.crop_fraction.or(asked.framing.crop).unwrap_or(Framing::USUAL_CROP);
        Preprocessing {
            framing: Framing {
                crop: (resize != Resize::Stretch).then_some(fraction),
                squashes: resize == Resize::Squash,
                interpolation: self.interpolation.unwrap_or(asked.framing.interpolation),
                ..asked.framing
            },
            mean: self.mean.unwrap_or(asked.mean),
            std: self.std.unwrap_or(asked.std),
        }
    }

    /// Whether it can do without the weights' word on how to prepare images.
    pub(crate) fn states_preprocessing(&self) -> bool {
        self.resize.is_some() && self.mean.is_some() && self.std.is_some()
    }

    /// Writes [`Self::preprocessing`] into its keys, so that a checkpoint needs nothing else to repeat it.
    pub(crate) fn settle_preprocessing(&mut self, asked: Option<Preprocessing>) {
        let Preprocessing { framing, mean, std } = self.preprocessing(asked);
        self.resize = Some(framing.resize());
        self.mean = Some(mean);
        self.std = Some(std);
        if asked.is_some() {
            self.crop_fraction = framing.crop.or(self.crop_fraction);
            self.interpolation = Some(framing.interpolation);
        }
    }

    fn read_kind(settings: &Settings, model: KindSpec) -> Result<DataKind> {
        let suited = model.data_kinds;
        let names = suited.iter().map(DataKind::to_string).collect::<Vec<_>>().join(", ");
        match settings.get("data.kind", choice)? {
            Some(kind) if suited.contains(&kind) => Ok(kind),
            Some(kind) => Err(settings.blame(
                &["model.kind", "data.kind"],
                format!("{model} cannot train on `{kind}` data; set data.kind to one of {names}"),
            )),
            None => {
                Err(settings.blame(&[], format!("data.train is missing; it names the examples that {model} trains on, which can be {names}")))
            }
        }
    }
}

fn crop_fraction(given: &Given) -> Result<f64, String> {
    let fraction = positive(given).ok().filter(|fraction| Framing::CROPS.contains(fraction));
    fraction.ok_or_else(|| Framing::CROPS_IN_WORDS.into())
}

fn column(given: &Given) -> Result<Column, String> {
    let column = match given.value.is_integer() {
        true => whole(1..=usize::MAX)(given).map(Column::Number),
        false => text(given).map(Column::Name),
    };
    column.map_err(|_| "a column's name, or its number counted from 1".into())
}

fn delimiter(given: &Given) -> Result<char, String> {
    let character = match text(given).unwrap_or_default().as_str() {
        "tab" | "\\t" => Some('\t'),
        other => other.parse().ok().filter(|c| !matches!(c, '"' | '\n' | '\r')),
    };
    character.ok_or_else(|| r#"one character, such as "," or ";", or "tab""#.into())
}

fn encoding(given: &Given) -> Result<String, String> {
    let known = |label: &String| Encoding::for_label_no_replacement(label.as_bytes()).is_some();
    let label = text(given).ok().filter(known);
    label.ok_or_else(|| r#"an encoding's name, such as "utf-8", "windows-1251" or "shift_jis""#.into())
}
