//! Runs the command in a folder of its own, and measures it as the operating system does.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::peak;

pub const MIB: u64 = 1 << 20;

pub struct Folder(tempfile::TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// The peak resident bytes: the figure that `/usr/bin/time -v` prints.
    pub peak: u64,
}

impl Folder {
    /// A folder that holds `config.toml`.
    pub fn with_config(text: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("config.toml", text);
        folder
    }

    /// As [`Self::with_config`], but beside the build, since the system's temporary folder may be a tmpfs.
    pub fn on_disk(text: &str) -> Self {
        let folder = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        folder.write("config.toml", text);
        folder
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// For a test that needs the process while it runs, or sets its environment. Its output is piped.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ckpt-train"));
        command.args(arguments.split_whitespace()).current_dir(self.root());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `arguments` are split at spaces.
    pub fn run(&self, arguments: &str) -> Outcome {
        self.run_on(arguments, Stdio::null(), &tempfile::NamedTempFile::new().unwrap().into_temp_path())
    }

    /// As [`Self::run`], reading `input` and writing to the file `output`.
    pub fn run_on(&self, arguments: &str, input: Stdio, output: &Path) -> Outcome {
        let errors = tempfile::NamedTempFile::new().unwrap();
        let files = [output, errors.path()];
        let [stdout, stderr] = files.map(|file| File::create(file).unwrap().into());
        let (status, peak) = peak::measure(&self.command(arguments), [input, stdout, stderr]);
        let [stdout, stderr] = files.map(|file| std::fs::read_to_string(file).unwrap());
        let status = status.code().unwrap_or_else(|| panic!("killed by a signal: {stderr}"));
        Outcome { status, stdout, stderr, peak }
    }
}

impl Outcome {
    /// Fails unless the run ended with `status` and said all of `words` on standard error.
    #[track_caller]
    pub fn expect(self, status: i32, words: &[&str]) -> Self {
        assert!(self.status == status && words.iter().all(|word| self.stderr.contains(word)), "{self:#?}");
        self
    }

    /// What a successful run printed.
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }
}
