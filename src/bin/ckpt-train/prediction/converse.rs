//! `ckpt-train chat` and `predict --chat`: each input is a user's turn, under the model's chat template.

use std::io::{IsTerminal, Write};

use ckpt_train::{Bytes, Error, Result};

use super::answers::Answers;
use super::decoding::{CHUNK, Decoder, LanguageModel, Reading};
use super::inputs::{Inputs, head_bytes};
use super::request::{Chat, Needs, Pass, Request};
use crate::config::Pretrained;
use crate::data::{
    ChatFormat, Codec, Conversation, Message, Need, Stop, TOKENIZER_CODE, TemplateSource, TokenizerFile,
};
use crate::terminal::output::{note, say};

const COMMANDS: &str =
    "/reset forgets the conversation, /system TEXT starts one with that system prompt, /exit ends";
/// Of a conversation, beyond which the oldest are forgotten.
const MOST_MESSAGES: usize = 64;

struct Chatter<'a> {
    decoder: Decoder<'a>,
    format: ChatFormat,
    /// The marker that ends a turn, if it is no token of its own.
    stop_text: Option<String>,
    /// In tokens.
    longest_prompt: usize,
    system: Option<String>,
    so_far: SoFar,
}

/// What has been said in a conversation.
#[derive(Default)]
struct SoFar {
    /// Questions and answers in turn.
    history: Vec<Message>,
    /// The model's keys and values, and the ids that they are of.
    reading: Reading,
    read: Vec<u32>,
}

/// `passes` are what `model` runs.
pub(super) fn converse(
    request: &Request,
    chat: &Chat,
    pretrained: &Pretrained,
    inputs: Inputs,
    passes: Vec<Pass>,
    model: LanguageModel,
) -> Result<()> {
    let config = &request.config;
    let [vocab, _] = request.task.sizes();
    let source = TemplateSource::require(pretrained)?;
    let tokenizer = TokenizerFile::of(pretrained)?;
    let tokens = config.data.max_length.saturating_add(request.sampling.length);
    // What fits the context, a new turn, and the system prompt.
    let text_bytes =
        32 * tokens + head_bytes(config.data.max_length) + chat.system.as_ref().map_or(0, String::len);
    let needs = Needs {
        named: vec![
            inputs.memory,
            Need::Tokenizer.of(tokenizer.as_ref().map_or(0, TokenizerFile::peak_bytes) + TOKENIZER_CODE),
            Need::Template.of(ChatFormat::bytes(&source, MOST_MESSAGES + 2, text_bytes)),
        ],
        // A step's logits, and a prompt's ids with their places.
        buffers: Bytes::mib(1) + Bytes::new((16 * vocab + 64 * tokens) as u64),
        remedy: Some("a lower --length, or a shorter context with --set data.max_length=N"),
    };
    request.answer(passes, needs, |predictor, labels, answers| {
        let format = ChatFormat::new(&source, Codec::open(config, labels, tokenizer)?, vocab, &config.data)?;
        let Stop { ids, text: stop_text } = format.stop().map_err(Error::Input)?;
        let mut decoder = Decoder::new(request, predictor, model);
        decoder.ends.extend(ids);
        let (longest_prompt, system) = (config.data.max_length, chat.system.clone());
        let mut chatter =
            Chatter { decoder, format, stop_text, longest_prompt, system, so_far: SoFar::default() };
        chatter.answer_all(inputs, chat.keeps_history, answers)
    })
}

impl Chatter<'_> {
    fn answer_all(&mut self, mut inputs: Inputs, keeps_history: bool, answers: &mut Answers) -> Result<()> {
        let is_interactive = keeps_history && std::io::stdin().is_terminal();
        if is_interactive {
            say(COMMANDS);
            inputs.prompt = Some(|| drop(std::io::stderr().write_all(b"\n> ")));
        }
        let mut number = 0;
        while answers.is_read()
            && let Some(mut text) = inputs.next()?
        {
            let (turn, is_cut) = text.head(head_bytes(self.longest_prompt))?;
            if !keeps_history {
                self.so_far = SoFar::default();
            } else if matches!(turn.trim(), "/exit" | "/quit") {
                break;
            } else if self.obey(turn.trim()) {
                continue;
            }
            match self.ask(&turn, is_cut) {
                Ok(prompt) => self.answer(&turn, prompt, number, answers)?,
                // The user can type something else.
                Err(cause) if is_interactive => say(format_args!("error: {cause}")),
                Err(cause) => return Err(Error::Input(format!("`{}`: {cause}", text.shown))),
            }
            number += 1;
        }
        Ok(())
    }

    /// Whether a line of a conversation is a command or blank, and so no turn.
    fn obey(&mut self, line: &str) -> bool {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        match word {
            "" => return true,
            "/help" => {
                say(COMMANDS);
                return true;
            }
            "/reset" | "/clear" => {}
            "/system" => self.system = Some(rest.trim().to_owned()).filter(|text| !text.is_empty()),
            _ => return false,
        }
        self.so_far = SoFar::default();
        say("a new conversation begins");
        true
    }

    /// Adds a turn to the history, and gives the prompt. The oldest turns make room for it if they must.
    fn ask(&mut self, turn: &str, is_cut: bool) -> Result<Vec<u32>, String> {
        let most = self.longest_prompt;
        let question = Message::new("user", turn);
        let firsts =
            (self.so_far.history.len().saturating_sub(MOST_MESSAGES)..=self.so_far.history.len()).step_by(2);
        for first in firsts.filter(|_| !is_cut) {
            let system = self.system.as_deref().map(|text| Message::new("system", text));
            let turns = self.so_far.history[first..].iter().chain([&question]).cloned();
            let conversation = Conversation::of(system.into_iter().chain(turns));
            let Some(prompt) = self.format.prompt(conversation, most)? else { continue };
            if first > 0 {
                note(format_args!(
                    "the oldest turns are forgotten, to keep within {} turns and data.max_length = {most} tokens",
                    MOST_MESSAGES / 2
                ));
            }
            self.so_far.history.drain(..first);
            self.so_far.history.push(question);
            return Ok(prompt);
        }
        Err(format!(
            "with the template, this turn is longer than {most} tokens; --set data.max_length=N allows more"
        ))
    }

    /// Leaves only the end of `prompt` unread. What the model has read already is kept if the prompt goes on from it.
    fn catch_up(&mut self, prompt: Vec<u32>) -> Result<()> {
        match prompt
            .strip_prefix(&self.so_far.read[..])
            .filter(|new| !new.is_empty() && !self.so_far.read.is_empty())
        {
            Some(new) => {
                let (most, last) = new.split_at((new.len() - 1) / CHUNK * CHUNK);
                for chunk in most.chunks(CHUNK) {
                    self.decoder.read(chunk, &mut self.so_far.reading.memory)?;
                }
                self.so_far.reading.unread = last.to_vec();
            }
            None => self.so_far.reading = Reading { memory: Vec::new(), unread: prompt.clone() },
        }
        self.so_far.read = prompt;
        Ok(())
    }

    fn answer(&mut self, turn: &str, prompt: Vec<u32>, number: u64, answers: &mut Answers) -> Result<()> {
        if answers.has_fields() {
            answers.begin_field("input")?;
            answers.add_text(turn)?;
        }
        answers.begin_field("output")?;
        self.catch_up(prompt)?;
        let mut decode = self.format.codec.decoder();
        let mut answer = Streamed { stop: self.stop_text.as_deref(), ..Streamed::default() };
        let has_ended = self.decoder.continue_text(&mut self.so_far.reading, number, &mut |id| {
            self.so_far.read.push(id);
            answers.add_text(answer.add(&decode(id)?))?;
            Ok(answers.is_read() && !answer.is_stopped)
        })?;
        self.so_far.read.truncate(self.so_far.read.len() - self.so_far.reading.unread.len());
        answers.add_text(&answer.text[answer.shown..])?;
        answers.end_answer()?;
        if !has_ended {
            note(format_args!("the answer was cut at --length {}", self.decoder.length));
        }
        self.so_far.history.push(Message::new("assistant", &answer.text));
        Ok(())
    }
}

/// An answer that is shown as it grows, but for an end that may turn out to be the text that stops it.
#[derive(Default)]
struct Streamed<'a> {
    stop: Option<&'a str>,
    text: String,
    /// In bytes.
    shown: usize,
    is_stopped: bool,
}

impl Streamed<'_> {
    /// Gives what can now be shown.
    fn add(&mut self, piece: &str) -> &str {
        self.text += piece;
        let start = self.shown;
        self.shown = self.text.len();
        if let Some(stop) = self.stop {
            let may_stop =
                |at: &usize| self.text[*at..].starts_with(stop) || stop.starts_with(&self.text[*at..]);
            let mut places = (start..self.text.len()).filter(|&at| self.text.is_char_boundary(at));
            self.shown = places.find(may_stop).unwrap_or(self.shown);
            self.is_stopped = self.text[self.shown..].starts_with(stop);
        }
        if self.is_stopped {
            self.text.truncate(self.shown);
        }
        &self.text[start..self.shown]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_of_several_tokens_stops_an_answer_and_is_never_shown() {
        let mut answer = Streamed { stop: Some("<end>"), ..Streamed::default() };
        let shown = ["é <", "e", "b> <e", "nd> more"].map(|piece| answer.add(piece).to_owned());
        assert_eq!(shown, ["é ", "", "<eb> ", ""]);
        assert!(answer.is_stopped && answer.text == "é <eb> ");
    }
}
