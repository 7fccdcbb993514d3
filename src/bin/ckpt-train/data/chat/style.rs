//! What a template writes around a turn, as a few short conversations show it.

use serde_json::json;

use super::conversation::{Conversation, Message};
use super::marks::Object;
use super::template::Template;
use crate::data::text::Codec;

/// Stand-ins for what comes before an answer, and for the answer. No filter trims or changes them.
const BEFORE: &str = "\u{a490}\u{a491}";
const ANSWER: &str = "\u{a492}\u{a493}";
/// Of the length that Mistral's templates demand.
const CALL_ID: &str = "call00001";

pub(super) struct Style {
    /// What the template was given beside the messages.
    pub variables: Object,
    /// What follows an answer that ends a conversation, without white space at its end.
    pub closing: String,
    /// Texts after which the model starts to write, whether a question or a tool's result came before.
    pub openings: Vec<String>,
    /// Texts with which it stops: after an answer, and after a call.
    pub ends: Vec<String>,
    /// Whether a call's arguments may stay a text of JSON, since it prints them as they are.
    pub takes_argument_text: bool,
    /// A conversation of all three roles, which has each marker of a turn and none of a thought.
    pub turns: String,
}

/// The start that both share.
pub(super) fn shared<'a>(a: &'a str, b: &str) -> &'a str {
    &a[..a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()]
}

fn calling(arguments: serde_json::Value) -> Message {
    let mut message = Message::new("assistant", "");
    let function = json!({ "name": "f", "arguments": arguments });
    message.fields["tool_calls"] = json!([{ "id": CALL_ID, "type": "function", "function": function }]);
    message
}

/// Where each added token in `text` ends.
fn marker_ends(codec: &Codec, text: &str) -> Result<Vec<usize>, String> {
    let tokens = codec.place(text, &[], text.len())?;
    Ok(tokens.iter().filter(|token| codec.is_special(token.id)).map(|token| token.end).collect())
}

impl Style {
    pub(super) fn of(template: &mut Template, codec: &Codec, variables: &Object) -> Result<Self, String> {
        let mut render = |messages: &[Message], prompts| {
            template
                .render(&Conversation { messages: messages.into(), variables: variables.clone() }, prompts)
        };
        let after = |text: String, part: &str| text.rsplit_once(part).map(|(_, after)| after.to_owned());
        let [question, answer] = [Message::new("user", BEFORE), Message::new("assistant", ANSWER)];
        let exchange = render(&[question.clone(), answer.clone()], false)?;
        let closing = after(exchange, ANSWER)
            .ok_or("the chat template never prints the `content` of the assistant's `messages`")?;
        let closing = closing.trim_end().to_owned();
        let first_marker = marker_ends(codec, &closing)?.first().map_or(&*closing, |&end| &closing[..end]);
        let mut ends = vec![first_marker.trim().to_owned()];

        // Many templates have no place for tools or a system turn, and fail on them.
        let hello = Message::new("user", "Hello");
        let called = render(&[hello.clone(), calling(json!({ "key": ANSWER }))], false).unwrap_or_default();
        let is_other = |text: &String| ends[0].is_empty() || !text.contains(&ends[0]);
        if let Some(text) = after(called.clone(), ANSWER).filter(is_other) {
            let marker = marker_ends(codec, &text)?.last().map(|&end| text[..end].trim_end());
            let added = codec.added().into_iter().map(|(added, _)| added);
            let spelt = added.filter(|added| marker.is_some_and(|marker| marker.ends_with(added)));
            ends.extend(spelt.max_by_key(|added| added.len()).map(String::from));
        }
        ends.retain(|end| !end.is_empty());
        let as_text = r#"{"key":"value"}"#;
        let has_own_syntax =
            called.contains(ANSWER) && !called.contains(r#""key":"#) && !called.contains("'key':");
        let takes_argument_text = !has_own_syntax
            && render(&[hello.clone(), calling(as_text.into())], false)
                .is_ok_and(|text| text.contains(as_text));

        let mut result = Message::new("tool", BEFORE);
        result.fields["tool_call_id"] = CALL_ID.into();
        result.fields["name"] = "f".into();
        let mut openings = Vec::new();
        for start in [vec![question], vec![hello.clone(), calling(json!({})), result]] {
            let answered = [&start[..], std::slice::from_ref(&answer)].concat();
            // An earlier answer may have a shorter header than the last.
            let continued = [&answered[..], std::slice::from_ref(&hello)].concat();
            let [unprompted, prompt, answered, continued] =
                [(&start, false), (&start, true), (&answered, false), (&continued, false)].map(
                    |(messages, prompts)| render(messages, prompts).ok().and_then(|text| after(text, BEFORE)),
                );
            for (header, _) in
                [&answered, &continued].into_iter().flatten().filter_map(|text| text.split_once(ANSWER))
            {
                match prompt.as_deref().zip(unprompted.as_deref()).filter(|(with, without)| with != without) {
                    // The model must write whatever the template adds after its prompt, such as an empty thought.
                    Some((prompt, unprompted)) => {
                        for opening in [prompt, shared(prompt, header)] {
                            let own = &opening[shared(opening, unprompted).len()..];
                            openings.extend([opening, own].map(|text| text.trim_start().to_owned()));
                        }
                    }
                    None => openings.extend([header.trim_start(), header.trim()].map(String::from)),
                }
            }
        }
        openings.retain(|opening| !opening.is_empty());

        let turns = [Message::new("system", "Hello"), hello.clone(), answer, hello];
        let turns =
            render(&turns, false).or_else(|_| render(&turns[1..], false)).unwrap_or_default() + &closing;
        Ok(Self { variables: variables.clone(), closing, openings, ends, takes_argument_text, turns })
    }
}
