//! The environment variables of Python's `huggingface_hub`, read as it reads them.

use std::env;
use std::path::PathBuf;

/// A variable that is set and not empty.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether the first of these variables that is set is true.
pub(super) fn is_on(names: &[&str]) -> bool {
    let value = names.iter().find_map(|name| variable(name));
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

/// With `~` and `$NAME` expanded, since a Dockerfile or an `.env` file leaves them as they are.
pub(super) fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).into_owned().into())
}

/// The folder of the cache and the user's token.
pub(super) fn home() -> PathBuf {
    let user = || env::home_dir().unwrap_or_default().join(".cache");
    path("HF_HOME").unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(user).join("huggingface"))
}

pub(super) fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

#[cfg(feature = "hub")]
pub(super) fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let clean =
        |text: String| Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|it| !it.is_empty());
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    let named = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    named.and_then(clean).or_else(|| clean(std::fs::read_to_string(file).ok()?))
}

/// The default is longer than Python's, since a mirror may fetch a file before it answers.
#[cfg(feature = "hub")]
pub(super) fn timeout(name: &str) -> std::time::Duration {
    let seconds = variable(name).and_then(|text| text.trim().parse::<u32>().ok());
    std::time::Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(60).into())
}
