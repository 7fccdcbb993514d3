//! Keeps a conversation's text from being read as the template's markers.
//!
//! Where a text spells a marker, a sign is put inside the spelling before the template sees it. The sign is taken
//! out of what the template renders, and no token may span its place.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::conversation::Conversation;

/// Yi syllables, which no filter trims, escapes or changes the case of.
const SIGNS: std::ops::RangeInclusive<char> = '\u{a000}'..='\u{a48c}';

/// Two characters that neither a conversation nor its template has.
#[derive(Clone, Copy)]
pub(super) struct Signs {
    pub cut: char,
    pub tag: char,
}

impl Signs {
    pub(super) fn absent_from(conversation: &Conversation, template: &str) -> Result<Self, String> {
        let mut used = HashSet::new();
        let mut add_used = |text: &str| used.extend(text.chars().filter(|sign| SIGNS.contains(sign)));
        add_used(template);
        conversation.for_each_text(&mut add_used);
        let mut free = SIGNS.filter(|sign| !used.contains(sign));
        let (cut, tag) =
            free.next().zip(free.next()).ok_or("it holds every Yi syllable, and two must be free")?;
        Ok(Self { cut, tag })
    }

    /// Undoes what `tojson` makes of them when it writes only ASCII.
    pub(super) fn unescaped(self, text: String) -> String {
        [self.cut, self.tag].iter().fold(text, |text, &sign| {
            let escaped = format!("\\u{:04x}", u32::from(sign));
            if text.contains(&escaped) { text.replace(&escaped, &sign.to_string()) } else { text }
        })
    }

    /// A rendered text without its cuts, and their places in it.
    pub(super) fn cuts(self, rendered: &str) -> (String, Vec<usize>) {
        let mut text = String::with_capacity(rendered.len());
        let mut cuts = Vec::new();
        for part in rendered.split(self.cut) {
            text += part;
            cuts.push(text.len());
        }
        cuts.pop();
        (text, cuts)
    }
}

/// The spellings of some tokens.
#[derive(Default)]
pub(super) struct Markers {
    spellings: HashSet<String>,
    /// Each one's first byte and its length.
    shapes: BTreeSet<(u8, usize)>,
}

impl<'a> FromIterator<&'a str> for Markers {
    /// One character cannot be cut, and so is left out.
    fn from_iter<All: IntoIterator<Item = &'a str>>(all: All) -> Self {
        let spellings: HashSet<String> =
            all.into_iter().filter(|text| text.chars().nth(1).is_some()).map(Into::into).collect();
        Self { shapes: spellings.iter().map(|text| (text.as_bytes()[0], text.len())).collect(), spellings }
    }
}

impl Markers {
    pub(super) fn has(&self, text: &str) -> bool {
        self.spellings.contains(text)
    }

    /// Puts `cut` before the last character of each marker that the texts in `value` spell.
    pub(super) fn cut_in(&self, value: &mut Value, cut: char) {
        match value {
            Value::String(text) => *text = self.with_cuts(text, cut),
            Value::Array(items) => items.iter_mut().for_each(|item| self.cut_in(item, cut)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.cut_in(field, cut));
                *fields = std::mem::take(fields)
                    .into_iter()
                    .map(|(name, field)| (self.with_cuts(&name, cut), field))
                    .collect();
            }
            _ => {}
        }
    }

    fn with_cuts(&self, text: &str, cut: char) -> String {
        let mut places = BTreeSet::new();
        for (start, first) in text.bytes().enumerate() {
            for (_, length) in self.shapes.range((first, 0)..=(first, usize::MAX)) {
                if text.get(start..start + length).is_some_and(|part| self.spellings.contains(part)) {
                    places.insert(text.floor_char_boundary(start + length - 1));
                }
            }
        }
        let mut marked = String::with_capacity(text.len());
        let mut start = 0;
        for place in places {
            marked += &text[start..place];
            marked.push(cut);
            start = place;
        }
        marked + &text[start..]
    }
}
