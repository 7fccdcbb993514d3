//! The places that say which token or class an id stands for.

use std::path::Path;

use ckpt_train::Result;

use super::json::Member::{Index, Key};
use super::json::walk;
use crate::config::for_each_class;
use crate::data::Event::{Text, Whole};
use crate::data::{FIRST_TOKEN, Labels};

/// Which of a translator's vocabularies. Other models have one list of names, which serves as both.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Source,
    Target,
}

#[derive(Clone, Copy)]
pub(super) enum Naming<'a> {
    /// This run's own.
    Data(&'a Labels, Side),
    /// A checkpoint's `labels.json`.
    Saved(&'a Path, Side),
    /// A `tokenizer.json`.
    Tokenizer(&'a Path),
    /// A classifier's `config.json`.
    Architecture(&'a Path),
}

impl Naming<'_> {
    /// Gives `visit` each id that has a name. Returns how many ids there are, unless that is not known.
    pub(super) fn for_each(self, mut visit: impl FnMut(u32, &str)) -> Result<Option<usize>> {
        match self {
            Self::Data(labels, side) => {
                labels.for_each_name(side as usize, visit);
                Ok(Some(labels.sizes()[side as usize]))
            }
            Self::Saved(path, side) => saved_names(path, side, &mut visit),
            Self::Tokenizer(path) => token_names(path, &mut visit).map(|()| None),
            Self::Architecture(path) => {
                // That is what Transformers calls a class that has no name.
                let is_name = |class, name: &str| name != format!("LABEL_{class}");
                let named = for_each_class(path, |class, name| {
                    if is_name(class, name) {
                        visit(class, name);
                    }
                });
                named.map(|_| None)
            }
        }
    }
}

/// As [`Labels::for_each_name`], from the JSON of one.
fn saved_names(path: &Path, side: Side, visit: &mut impl FnMut(u32, &str)) -> Result<Option<usize>> {
    let list = ["source", "target"][side as usize];
    let mut count = None;
    walk(path, |way, leaf| match (way, leaf) {
        ([Key("classes"), Key("count")] | [Key("ids"), Key("vocab")], Whole(size)) => {
            count = size.try_into().ok();
        }
        ([Key("classes"), Key("names"), Index(class)], Text(name)) => visit(*class, name),
        ([Key("text"), Key(key), Index(index)], Text(token)) if *key == list => {
            let id = index.saturating_add(FIRST_TOKEN);
            count = Some(id as usize + 1);
            visit(id, token);
        }
        ([Key("characters"), Key("alphabet")], Text(alphabet)) => {
            count = Some(alphabet.chars().count());
            for (id, character) in (0..).zip(alphabet.split_inclusive(|_| true)) {
                visit(id, character);
            }
        }
        _ => {}
    })?;
    Ok(count)
}

fn token_names(path: &Path, visit: &mut impl FnMut(u32, &str)) -> Result<()> {
    // An added token's two fields may come in either order.
    let mut added: (Option<u32>, Option<String>) = (None, None);
    walk(path, |way, leaf| {
        match (way, leaf) {
            ([Key("model"), Key("vocab"), Key(token)], Whole(id)) => {
                visit(id.try_into().unwrap_or(u32::MAX), token);
            }
            // A Unigram model lists pairs of a token and its score.
            ([Key("model"), Key("vocab"), Index(id), Index(0)], Text(token)) => visit(*id, token),
            ([Key("added_tokens"), _, Key("id")], Whole(id)) => added.0 = id.try_into().ok(),
            ([Key("added_tokens"), _, Key("content")], Text(token)) => added.1 = Some(token.into()),
            _ => {}
        }
        if let (Some(id), Some(token)) = &added {
            visit(*id, token);
            added = (None, None);
        }
    })
}
