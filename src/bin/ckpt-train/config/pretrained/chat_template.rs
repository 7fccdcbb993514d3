//! The chat template that `model.chat_template` names.

use std::path::Path;

use ckpt_train::{Error, Result};
use serde_json::Value;

use crate::config::limits;
use crate::text::{decode, excerpt};

/// Where Transformers saves the template for conversations with tools, beside the other.
pub(crate) const TOOL_USE: &str = "additional_chat_templates/tool_use.jinja";

const PLAIN_NAME: &str = "sample:plain";

/// It needs no token but the end token, so it suits a model that has never been tuned for chat.
const PLAIN: &str = "{{ bos_token }}\
{% for message in messages %}\
{{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}\
{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}\
{% endfor %}\
{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}";

/// The template in a `tokenizer_config.json`: the only one, or those called `default` and `tool_use`.
pub(crate) fn template_in(settings: &Value) -> Option<String> {
    let templates = &settings["chat_template"];
    let called = |name: &str| match templates {
        Value::Array(all) => all.iter().find(|one| one["name"] == name)?["template"].as_str(),
        all => all[name].as_str(),
    };
    Some(with_tool_use(templates.as_str().or(called("default"))?, called("tool_use")))
}

/// One template that is `tool_use` for a conversation with tools, and `default` for any other.
pub(super) fn with_tool_use(default: &str, tool_use: Option<&str>) -> String {
    let Some(tool_use) = tool_use else { return default.into() };
    // Jinja drops the line's end after a block's tag and at a template's end, and the indent before a tag.
    let [tool_use, default] = [tool_use, default].map(|text| {
        let text = text.strip_suffix('\n').map_or(text, |text| text.strip_suffix('\r').unwrap_or(text));
        format!("\n{text}{{{{ '' }}}}")
    });
    format!("{{% if tools is defined and tools is not none %}}{tool_use}{{% else %}}{default}{{% endif %}}")
}

/// The Jinja source of the template called `name`: a built-in one, a file of Jinja or a `tokenizer_config.json`.
pub(crate) fn read(name: &str) -> Result<String> {
    if name == PLAIN_NAME {
        return Ok(PLAIN.into());
    }
    if name.starts_with("sample:") {
        let name = excerpt(name);
        return Err(Error::Input(format!("{name}: the only built-in chat template is {PLAIN_NAME}")));
    }
    let path = Path::new(name);
    let fault = |cause: &dyn std::fmt::Display| {
        let advice = "model.chat_template names a Jinja file or a tokenizer_config.json";
        Error::in_file(path, format!("{cause}; {advice}"))
    };
    if !path.is_file() {
        return Err(fault(&"there is no such file"));
    }
    let bytes = limits::read_start(path).map_err(|cause| fault(&cause))?;
    if bytes.len() as u64 > limits::CONFIG_BYTES {
        return Err(fault(&"the file is larger than 1 MiB"));
    }
    let text = decode(path, &bytes)?;
    match serde_json::from_str::<Value>(&text) {
        Ok(settings) => template_in(&settings).ok_or_else(|| fault(&"it has no `chat_template`")),
        Err(_) => Ok(text),
    }
}
