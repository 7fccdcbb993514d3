//! The distinct labels of a table, and the class that each becomes.

use std::collections::HashMap;
use std::sync::Arc;

use unicode_normalization::UnicodeNormalization;

use crate::Result;
use crate::config::{Config, limits};
use crate::data::footprint::{Allowance, Need};
use crate::data::input::Input;
use crate::data::labels::{CLASS_NAME_BYTES, Ceiling, Labels, tidy};
use crate::data::table::TableFile;
use crate::data::vocabulary::Vocabulary;
use crate::error::shown;
use crate::text::excerpt;

/// So many labels fit in the program's overhead, whatever is left of the allowance.
const ORDINARY_BYTES: u64 = 256 << 10;

/// The labels so far. Each one's place is its provisional number.
pub(super) struct Seen {
    labels: Vocabulary,
    /// Of a checkpoint's classes that have no names, and so go by their numbers.
    numbered: std::ops::Range<usize>,
    /// The line of the first row, until another row has its label.
    lone_first_line: Option<u64>,
    allowance: Allowance,
}

/// One spelling of a label. A column of whole numbers with a gap in it is saved as `1.0`.
fn canonical(label: &str) -> String {
    let label = label.trim();
    let whole = label.split_once('.').filter(|(whole, fraction)| {
        whole.parse::<i64>().is_ok() && !fraction.is_empty() && fraction.bytes().all(|digit| digit == b'0')
    });
    tidy(whole.map_or(label, |parts| parts.0)).into()
}

impl Seen {
    /// A checkpoint's classes are there from the start, under their own numbers.
    pub(super) fn new(saved: Option<&Labels>, allowance: Allowance) -> Self {
        let (labels, numbered) = match saved {
            Some(Labels::Classes { count, names }) => {
                (Vocabulary::of(names.iter().map(String::as_str)), names.len()..*count)
            }
            _ => (Vocabulary::default(), 0..0),
        };
        Self { labels, numbered, lone_first_line: None, allowance }
    }

    /// An upper bound on the list while it grows, and while it is sorted and compared.
    pub(super) fn peak_bytes(&self) -> u64 {
        3 * self.labels.bytes() + 2 * CLASS_NAME_BYTES * self.labels.len() as u64
    }

    /// The provisional number of the `label` on a `line`. A new one is refused if the classes are `known`.
    pub(super) fn number(
        &mut self,
        file: &TableFile,
        line: u64,
        label: &str,
        known: Option<&str>,
    ) -> Result<u32> {
        let label = canonical(label);
        if let Some(number) = self.labels.find(&label) {
            self.lone_first_line.take_if(|_| number == 0);
            return Ok(number);
        }
        let is_numbered = label.parse().is_ok_and(|class| self.numbered.contains(&class));
        if let Some(known) = known.filter(|_| !is_numbered) {
            return Err(file.fault(line, format!("{known} has no class called `{}`", excerpt(&label))));
        }
        let number = self.labels.add(&label);
        if number == 0 {
            self.lone_first_line = Some(line);
        }
        if self.labels.len() > limits::CLASSES {
            let cause =
                format!("the file passes the limit of {} classes; check data.columns", limits::CLASSES);
            return Err(file.fault(line, cause));
        }
        let bytes = 2 * self.peak_bytes();
        if bytes > ORDINARY_BYTES && !self.allowance.admits(bytes) {
            let place = format!("the {} distinct labels of {}", self.labels.len(), shown(&file.input.path));
            return Err(self.allowance.refuse(place, Need::ClassNames.of(bytes)));
        }
        Ok(number)
    }

    /// Says what looks like a misreading of the training `file`, which has so many `rows`.
    pub(super) fn review(&self, file: &TableFile, rows: u64) {
        let count = self.labels.len() as u64;
        let first = excerpt(self.labels.get(0).unwrap_or_default());
        if rows >= 20 && 2 * count > rows {
            file.notice(&format!(
                "its {rows} rows have {count} different labels, such as `{first}`; if those are not classes, set data.columns"
            ));
        } else if let Some(line) =
            self.lone_first_line.filter(|_| file.config.header.is_none() && rows > count)
        {
            file.notice(&format!(
                "only line {line} has the label `{first}`; if that line is a header, set data.header = true"
            ));
        }
        let mut by_plain_spelling = HashMap::new();
        for label in self.labels.iter() {
            let plain = label.nfkc().collect::<String>().trim_end_matches('.').to_lowercase();
            if let Some(other) = by_plain_spelling.insert(plain, label) {
                let [one, other] = [other, label].map(excerpt);
                file.notice(&format!(
                    "`{one}` and `{other}` are two classes; if they are one, spell them alike"
                ));
                break;
            }
        }
    }

    /// The run's classes, which are the `saved` ones if there are any, and the class of each provisional number.
    pub(super) fn classes(
        &self,
        config: &Config,
        train: &Input,
        saved: Option<Labels>,
    ) -> Result<(Labels, Arc<[u32]>)> {
        if let Some(saved) = saved {
            let class = |(label, place): (&str, u32)| match (place as usize) < self.numbered.start {
                true => place,
                false => label.parse().unwrap_or(place),
            };
            return Ok((saved, self.labels.iter().zip(0..).map(class).collect()));
        }
        let found = self.labels.len();
        let ceiling = Ceiling::of_classes(config, None);
        if found > ceiling.size {
            return Err(train.fault(format!("it has {found} classes, which is more than {ceiling}")));
        }
        let count = config.model.classes.unwrap_or(found);
        if count == 1 {
            let only = excerpt(self.labels.get(0).unwrap_or_default());
            return Err(train.fault(format!(
                "every row has the label `{only}`, so there is nothing to tell apart; check data.columns"
            )));
        }

        // Numbers come in their own order, so that labels from 0 up are their classes' numbers.
        let mut sorted: Vec<(&str, usize)> = self.labels.iter().zip(0..).collect();
        sorted.sort_by_cached_key(|&(label, _)| (label.parse::<i64>().unwrap_or(i64::MAX), label));
        let mut classes = vec![0; found];
        for (class, &(_, number)) in (0..).zip(&sorted) {
            classes[number] = class;
        }
        let names = sorted.into_iter().map(|(label, _)| label.to_owned()).collect();
        Ok((Labels::Classes { count, names }, classes.into()))
    }
}
