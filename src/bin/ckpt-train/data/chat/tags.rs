//! Follows each text of a conversation through its template.
//!
//! Few templates mark their answers, and many trim, move or drop a text. So the conversation is rendered once more
//! with a numbered tag at each end of each text, however many turns it has.

use serde_json::Value;

use super::conversation::{Conversation, Message, THOUGHT};
use super::literal::Signs;

/// What a tag is at an end of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    ContentStart,
    ContentEnd,
    Thought,
    Speaker,
    /// The name of a tool that is called.
    Callee,
    Argument,
}

pub(super) struct Tag {
    pub message: usize,
    pub part: Part,
    /// Where it first appears in the text without tags, unless the template drops it.
    pub place: Option<usize>,
}

/// A conversation that was rendered with tags.
pub(super) struct Tagged {
    pub tags: Vec<Tag>,
    /// Without tags or cuts. A template that compares texts may give another than it does for the real ones.
    pub text: String,
}

/// `text` in three parts. The middle one has no white space or markup at its ends, where templates look for such
/// things as `<think>`.
pub(super) fn split_markup(text: &str) -> [&str; 3] {
    let is_name = |name: &str| name.len() <= 32 && !name.contains(char::is_whitespace);
    let mut core = text.trim();
    while let Some((_, rest)) =
        core.strip_prefix('<').and_then(|rest| rest.split_once('>')).filter(|found| is_name(found.0))
    {
        core = rest.trim_start();
    }
    let end = text.trim_end().len();
    let start = end - core.len();
    while let Some((rest, _)) =
        core.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')).filter(|found| is_name(found.1))
    {
        core = rest.trim_end();
    }
    let [start, end] =
        if core.is_empty() { [end - text.trim().len(), end] } else { [start, start + core.len()] };
    [&text[..start], &text[start..end], &text[end..]]
}

pub(super) type Chosen = fn(&Message) -> bool;

struct Tagger {
    sign: char,
    message: usize,
    tags: Vec<Tag>,
}

impl Tagger {
    fn tag(&mut self, value: &mut Value, parts: [Part; 2]) {
        match value {
            Value::String(text) if !text.trim().is_empty() => {
                let [head, core, tail] = split_markup(text);
                let [start, end] = parts.map(|part| {
                    self.tags.push(Tag { message: self.message, part, place: None });
                    format!("{0}{1}{0}", self.sign, self.tags.len() - 1)
                });
                *text = [head, &start, core, &end, tail].concat();
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.tag(item, parts)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.tag(field, parts)),
            _ => {}
        }
    }

    fn tag_all_but_content(&mut self, message: &mut Message) {
        // The name on a tool's result only repeats the call's.
        let has_speaker = message.role() != "tool";
        for (key, part) in [(THOUGHT, Part::Thought), ("name", Part::Speaker)] {
            if let Some(value) = message.fields.get_mut(key).filter(|_| has_speaker) {
                self.tag(value, [part; 2]);
            }
        }
        for function in message.functions_mut() {
            for (key, part) in [("name", Part::Callee), ("arguments", Part::Argument)] {
                if let Some(value) = function.get_mut(key) {
                    self.tag(value, [part; 2]);
                }
            }
        }
    }
}

impl Tagged {
    /// Tags the content of each message that is `chosen`, and with `all_parts` its other texts too.
    pub(super) fn render(
        conversation: &Conversation,
        signs: Signs,
        chosen: Chosen,
        all_parts: bool,
        render: &mut dyn FnMut(&Conversation) -> Result<String, String>,
    ) -> Result<Self, String> {
        let mut tagged = conversation.clone();
        let mut tagger = Tagger { sign: signs.tag, message: 0, tags: Vec::new() };
        for (index, message) in tagged.messages.iter_mut().enumerate().filter(|(_, message)| chosen(message))
        {
            tagger.message = index;
            tagger.tag(&mut message.fields["content"], [Part::ContentStart, Part::ContentEnd]);
            if all_parts {
                tagger.tag_all_but_content(message);
            }
        }
        let rendered = render(&tagged)?;
        let mut tags = tagger.tags;
        let mut text = String::with_capacity(rendered.len());
        for (index, piece) in rendered.split(signs.tag).enumerate() {
            if index % 2 == 0 {
                text.extend(piece.split(signs.cut));
            } else if let Some(tag) = piece.parse().ok().and_then(|number: usize| tags.get_mut(number)) {
                tag.place.get_or_insert(text.len());
            }
        }
        Ok(Self { tags, text })
    }
}
