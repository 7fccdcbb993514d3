//! Models from the Hub, against a small one on the loopback address.
#![cfg(all(feature = "hub", unix))]

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use common::Folder;

const FIRST_COMMIT: &str = "1111111111111111111111111111111111111111";
const SECOND_COMMIT: &str = "2222222222222222222222222222222222222222";
const CONFIG: &str = "[model]\nkind = 'causal-lm'\nweights = 'hf:some/model'
[data]\nkind = 'text'\ntrain = 'text'\nbatch_size = 2\nmax_length = 8\n[train]\nsteps = 1\n[checkpoint]\nsave = false\n";

#[derive(Default)]
struct State {
    /// Each request's method, revision and file.
    log: Vec<[String; 3]>,
    /// A file, and the status to answer with.
    failing: Option<(&'static str, u16)>,
    /// Whether the next download of weights breaks half way.
    breaks: bool,
}

/// A folder with a config, and a Hub that serves a tiny Llama. Its branch moves after the first request.
struct Hub {
    folder: Folder,
    address: String,
    state: Arc<Mutex<State>>,
}

fn answer(mut stream: TcpStream, model: &std::path::Path, state: &Mutex<State>) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let [.., revision, file] = words[1].split('/').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let state = &mut *state.lock().unwrap();
    let commit = match revision {
        "main" if state.log.is_empty() => FIRST_COMMIT,
        "main" => SECOND_COMMIT,
        commit => commit,
    };
    state.log.push([words[0], revision, file].map(String::from));

    let content = std::fs::read(model.join(file)).ok();
    let range = lines.iter().find_map(|line| {
        line.to_lowercase().strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok()
    });
    let status = match state.failing {
        Some((failing, status)) if failing == file => status,
        _ if content.is_none() => 404,
        _ if range.is_some() => 206,
        _ => 200,
    };
    let body = &content.unwrap_or_default()[range.unwrap_or(0)..];
    let etag = file.replace(['.', '_'], "");
    let head = format!(
        "HTTP/1.1 {status} X\r\nX-Repo-Commit: {commit}\r\nETag: \"{etag}\"\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).unwrap();
    if words[0] == "GET" {
        let breaks = file == "model.safetensors" && std::mem::take(&mut state.breaks);
        stream.write_all(&body[..if breaks { body.len() / 2 } else { body.len() }]).unwrap();
    }
}

impl Hub {
    fn start() -> Self {
        let folder = Folder::with_config(CONFIG);
        folder.write("text", "the cat sat on the mat. ".repeat(4));
        let made = folder.run(
            "config.toml --json --set model.weights= --set model.config=sample:tiny-llama --set train.steps=0 \
             --set checkpoint.save=true",
        );
        let model = folder.path(made.json()["checkpoint"].as_str().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| answer(stream.unwrap(), &model, &shared))
        });
        Self { folder, address, state }
    }

    fn train(&self, offline: bool) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ckpt-train"));
        command.args(["config.toml", "--json"]).current_dir(self.folder.path("")).env_clear();
        command.env("HF_HOME", self.folder.path("home")).env("HF_ENDPOINT", &self.address);
        command.env("HF_HUB_OFFLINE", if offline { "1" } else { "0" }).output().unwrap()
    }

    fn take_log(&self) -> Vec<[String; 3]> {
        std::mem::take(&mut self.state.lock().unwrap().log)
    }

    fn cache(&self) -> PathBuf {
        self.folder.path("home/hub/models--some--model")
    }
}

fn said(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn all_files_come_from_one_commit_into_the_usual_cache_and_are_fetched_once() {
    let hub = Hub::start();
    let first = hub.train(false);
    assert!(first.status.success(), "{}", said(&first));
    let log = hub.take_log();
    assert!(log[1..].iter().all(|[_, revision, _]| revision == FIRST_COMMIT), "{log:?}");
    assert_eq!(std::fs::read_to_string(hub.cache().join("refs/main")).unwrap(), FIRST_COMMIT);
    let link = hub.cache().join("snapshots").join(FIRST_COMMIT).join("config.json");
    assert_eq!(link.read_link().unwrap(), PathBuf::from("../../blobs/configjson"));

    for offline in [false, true] {
        assert!(hub.train(offline).status.success());
        assert!(hub.take_log().is_empty());
    }
}

#[test]
fn offline_a_model_that_is_not_cached_is_refused_without_a_request() {
    let hub = Hub::start();
    let refusal = hub.train(true);
    assert!(
        refusal.status.code() == Some(2) && said(&refusal).contains("HF_HUB_OFFLINE"),
        "{}",
        said(&refusal)
    );
    assert!(hub.take_log().is_empty());
}

#[test]
fn an_http_error_is_reported_as_itself_and_not_remembered_as_an_absent_file() {
    let hub = Hub::start();
    let failures = [
        ("config.json", 401),
        ("generation_config.json", 429),
        ("tokenizer.json", 503),
        ("model.safetensors", 500),
    ];
    for (file, status) in failures {
        hub.state.lock().unwrap().failing = Some((file, status));
        let failed = hub.train(false);
        let message = said(&failed);
        assert!(
            !failed.status.success() && message.contains(file) && message.contains(&status.to_string()),
            "{message}"
        );
    }
    hub.state.lock().unwrap().failing = None;
    assert!(hub.train(false).status.success());
}

#[test]
fn a_broken_download_goes_on_from_where_it_broke() {
    let hub = Hub::start();
    hub.state.lock().unwrap().breaks = true;
    let run = hub.train(false);
    assert!(run.status.success(), "{}", said(&run));
    let downloads =
        hub.take_log().into_iter().filter(|[method, _, file]| method == "GET" && file == "model.safetensors");
    assert_eq!(downloads.count(), 2);
    let original =
        std::fs::read(hub.folder.path("checkpoints/config/step-00000000/model.safetensors")).unwrap();
    assert!(std::fs::read(hub.cache().join("blobs/modelsafetensors")).unwrap() == original);
}
