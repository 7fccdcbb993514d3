//! Runs the command in a folder of its own, and measures it as the operating system does.
#![allow(dead_code, reason = "each test binary uses a part of this")]

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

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

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// `arguments` are split at spaces.
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps the child")]
    pub fn run(&self, arguments: &str) -> Outcome {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child = Command::new(env!("CARGO_BIN_EXE_ckpt-train"))
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        // SAFETY: all zeros is a valid `rusage`, and both pointers are to locals.
        let (status, usage) = unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
            assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0);
            (status, usage)
        };
        let [stdout, stderr] = [stdout, stderr].map(|file| std::fs::read_to_string(file).unwrap());
        assert!(libc::WIFEXITED(status), "killed by a signal: {stderr}");
        Outcome { status: libc::WEXITSTATUS(status), stdout, stderr, peak: usage.ru_maxrss as u64 * 1024 }
    }
}

impl Outcome {
    /// What a successful run printed.
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }
}
