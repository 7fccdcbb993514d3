//! A chat template: from a conversation to the text that the model reads, in bounded time and memory.

mod depth;
mod python;
mod source;

use std::path::PathBuf;
use std::rc::Rc;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use ckpt_train::{Bytes, Error, Result, memory};

pub(crate) use self::source::TemplateSource;
use super::conversation::{Conversation, Message, THOUGHT, THOUGHT_NAMES};
use crate::config::Date;
use crate::data::files::panics;
use crate::text::shown;

const NAME: &str = "template";
const ENDLESS: &str = "it was stopped, since it loops or grows without end";

/// The engine charges a unit of fuel for each instruction, and for this many bytes that it makes.
const BYTES_PER_FUEL: u64 = 64;
/// What any conversation may use, and what each message adds. Real templates take up to a few hundred a message.
const BASE_FUEL: u64 = 50_000;
const MESSAGE_FUEL: u64 = 1000;

/// A message as a template takes it.
fn converted(message: &Message) -> Value {
    let fields = message.fields.as_object().into_iter().flatten().flat_map(|(name, field)| {
        let names = if name == THOUGHT { &THOUGHT_NAMES[..] } else { &[name.as_str()] };
        let field = Value::from(Serde(field));
        names.iter().map(|&name| (name.to_owned(), field.clone())).collect::<Vec<_>>()
    });
    Value::from_pairs(fields)
}

/// Enough to copy the text 32 times.
fn extra_fuel(messages: usize, length: usize) -> u64 {
    MESSAGE_FUEL * messages as u64 + length as u64 / 2
}

pub(super) struct Template {
    environment: Rc<Environment<'static>>,
    path: PathBuf,
}

impl Template {
    /// An upper bound on the memory of a compiled template, and of rendering a conversation of no size.
    pub(super) fn bytes(source: &TemplateSource) -> u64 {
        /// The engine's own pages, and its stack.
        const ENGINE: u64 = 2 << 20;
        ENGINE + 128 * source.text.len() as u64 + BYTES_PER_FUEL * BASE_FUEL
    }

    /// What so many `messages`, of this `length` in all, add to [`Self::bytes`].
    pub(super) fn rendering_bytes(messages: usize, length: usize) -> u64 {
        BYTES_PER_FUEL * extra_fuel(messages, length)
    }

    pub(super) fn compile(source: &TemplateSource, date: Date) -> Result<Self> {
        let compile = || {
            let mut environment = python::environment(date)?;
            for (name, text) in &source.tokens {
                environment.add_global(name.clone(), text.as_str());
            }
            environment.add_template_owned(NAME, python::prepared(&source.text))?;
            Ok(environment)
        };
        let fault = |cause| Error::in_file(&source.path, format!("cannot read the chat template: {cause}"));
        depth::check(&source.text).map_err(fault)?;
        let environment = guarded(compile).map_err(fault)?;
        Ok(Self { environment: Rc::new(environment), path: source.path.clone() })
    }

    /// With `prompts`, the text ends with the header of the assistant's next turn.
    pub(super) fn render(&mut self, conversation: &Conversation, prompts: bool) -> Result<String, String> {
        let defaults = [("tools", Value::from(())), ("documents", Value::from(()))];
        let given =
            conversation.variables.iter().map(|(name, json)| (name.as_str(), Value::from(Serde(json))));
        let own = [
            ("messages", Value::from(conversation.messages.iter().map(converted).collect::<Vec<_>>())),
            ("add_generation_prompt", Value::from(prompts)),
        ];
        let variables = Value::from_pairs(defaults.into_iter().chain(given).chain(own));
        let fuel = BASE_FUEL + extra_fuel(conversation.messages.len(), conversation.size().length);
        Rc::make_mut(&mut self.environment).set_fuel(Some(fuel));
        let environment = self.environment.clone();
        let render = move || environment.get_template(NAME)?.render(variables);
        // Fuel is charged for a list's text only once that is written, and a list that holds another twice over
        // may have text without end. So the allocator keeps watch too.
        let most = Bytes::new(BYTES_PER_FUEL * fuel);
        let watched = || memory::within(most, render).unwrap_or_else(|| Err(ErrorKind::OutOfFuel.into()));
        guarded(watched).map_err(|cause| format!("the chat template ({}) fails: {cause}", shown(&self.path)))
    }
}

fn guarded<T>(work: impl FnOnce() -> Result<T, minijinja::Error>) -> Result<T, String> {
    panics::catch(work)?.map_err(|error| {
        let cause = match (error.kind(), error.detail()) {
            (ErrorKind::OutOfFuel, _) => ENDLESS.into(),
            (ErrorKind::InvalidOperation, Some(detail)) => detail.chars().take(300).collect(),
            (kind, Some(detail)) => format!("{kind}: {detail}"),
            (kind, None) => kind.to_string(),
        };
        error.line().map_or(cause.clone(), |line| format!("{cause} (on its line {line})"))
    })
}
