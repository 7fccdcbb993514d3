//! Requests to the Hub.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{home, is_commit, variable};
use crate::text::excerpt;
use crate::{Error, Result};

/// The Hub redirects within itself when a model has been renamed.
const MOST_REDIRECTS: usize = 5;
/// Tries in a row that may add nothing to a download.
const MOST_FAILURES: usize = 3;
/// How long a download may go without a byte.
const STALL: Duration = Duration::from_secs(60);

/// What the Hub says of a file.
pub(super) struct Metadata {
    pub commit: Option<String>,
    /// `None` if the model has no such file.
    pub content: Option<Content>,
}

pub(super) struct Content {
    pub etag: String,
    bytes: Option<u64>,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    /// `owner/name`
    model: String,
}

fn token() -> Option<String> {
    let file = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), PathBuf::from);
    let named = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    let token = named.or_else(|| std::fs::read_to_string(file).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    /// It waits for each answer for at most `patience`.
    pub(super) fn new(model: String, patience: Duration) -> Self {
        #[allow(deprecated, reason = "the post-quantum provider takes minutes to build")]
        let ciphers = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(ciphers))
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("ckpt-train/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_recv_response(Some(patience))
            .timeout_per_read(Some(STALL));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: config.build().new_agent(), endpoint, token: token(), model }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.model)
    }

    fn signed(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        // A compressed answer would have another length and tag than the file.
        let request = request.header("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn fault(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        Error::Input(format!("model.weights: `hf:{}`: cannot download {file}: {cause}", self.model))
    }

    fn unreachable(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        self.fault(file, format!("no answer from {} ({cause}); check the network", self.endpoint))
    }

    fn refusal(&self, file: &str, response: &Response<Body>) -> Error {
        let status = response.status();
        let reason = header(response, "X-Error-Message").map(|text| format!(" ({})", excerpt(text)));
        let advice = match status.as_u16() {
            401 | 403 | 404 => "check the name, and HF_TOKEN if the model is private or gated",
            _ => "try again later",
        };
        let reason = reason.unwrap_or_default();
        self.fault(file, format!("{} answered HTTP {status}{reason}; {advice}", self.endpoint))
    }

    /// The Hub's own answer. It may point to another host, which knows nothing of commits.
    fn head(&self, revision: &str, file: &str) -> Result<Response<Body>> {
        let mut url = self.url(revision, file);
        for _ in 0..=MOST_REDIRECTS {
            let request = self.signed(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().map_err(|cause| self.unreachable(file, cause))?;
            let location = header(&response, "Location").filter(|_| response.status().is_redirection());
            let Some(path) = location.filter(|location| location.starts_with('/')) else {
                return Ok(response);
            };
            let origin: Vec<&str> = self.endpoint.splitn(4, '/').take(3).collect();
            url = origin.join("/") + path;
        }
        Err(self.fault(file, "too many redirects"))
    }

    pub(super) fn metadata(&self, revision: &str, file: &str) -> Result<Metadata> {
        let response = self.head(revision, file)?;
        let status = response.status();
        let commit = header(&response, "X-Repo-Commit").filter(|commit| is_commit(commit)).map(String::from);
        let only_the_file = header(&response, "X-Error-Code").is_none_or(|code| code == "EntryNotFound");
        if status == StatusCode::NOT_FOUND && only_the_file {
            return Ok(Metadata { commit, content: None });
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(self.refusal(file, &response));
        }

        // The tag becomes a file's name.
        let is_plain =
            |tag: &&str| !tag.is_empty() && tag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let etag = header(&response, "X-Linked-Etag").or(header(&response, "ETag"));
        let etag = etag.map(|tag| tag.trim_start_matches("W/").trim_matches('"')).filter(is_plain);
        let etag =
            etag.ok_or_else(|| self.fault(file, "the answer has no usable ETag; check HF_ENDPOINT"))?;
        let own_length = header(&response, "Content-Length").filter(|_| status.is_success());
        let bytes = header(&response, "X-Linked-Size").or(own_length).and_then(|text| text.parse().ok());
        Ok(Metadata { commit, content: Some(Content { etag: etag.into(), bytes }) })
    }

    /// Completes `out`, which lies at `path`. A broken connection goes on from where it broke.
    pub(super) fn download(
        &self,
        commit: &str,
        file: &str,
        content: &Content,
        out: &mut File,
        path: &Path,
    ) -> Result<()> {
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::new(content.bytes.unwrap_or(0)).with_message(file.to_owned());
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let mut failures = 0;
        let mut furthest = 0;
        loop {
            let mut held = out.seek(SeekFrom::End(0)).map_err(Error::io(path))?;
            let mut request = self.signed(self.agent.get(self.url(commit, file)));
            if held > 0 && content.bytes.is_some_and(|bytes| held < bytes) {
                request = request.header("Range", format!("bytes={held}-"));
            }
            let response = request.call().map_err(|cause| self.unreachable(file, cause))?;
            if !response.status().is_success() {
                return Err(self.refusal(file, &response));
            }
            if response.status() != StatusCode::PARTIAL_CONTENT {
                out.set_len(0).and_then(|()| out.rewind()).map_err(Error::io(path))?;
                held = 0;
            }

            let mut body = response.into_body().into_reader();
            let mut buffer = vec![0; 256 << 10];
            let broke = loop {
                match body.read(&mut buffer) {
                    Ok(0) => break None,
                    Ok(count) => {
                        out.write_all(&buffer[..count]).map_err(Error::io(path))?;
                        held += count as u64;
                        bar.set_position(held);
                    }
                    Err(cause) => break Some(cause.to_string()),
                }
            };
            let wrong_length = content.bytes.filter(|&bytes| bytes != held);
            let Some(cause) = broke.or(wrong_length.map(|bytes| format!("it should have {bytes} bytes")))
            else {
                bar.finish_and_clear();
                return Ok(());
            };
            failures = if held > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(held);
            if failures == MOST_FAILURES {
                return Err(self.fault(file, format!("it stopped after {held} bytes ({cause}); try again")));
            }
        }
    }
}
