//! Measures a command's peak resident memory, as `/usr/bin/time` does.
//!
//! On Linux a child's peak starts from its parent's, which any test that runs meanwhile can raise.
//! So the command is the child of a fresh copy of the test program, which never reaches its `main`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

/// Set for the copy: the file that takes the command's status and peak.
const REPORT: &str = "CKPT_TRAIN_TEST_PEAK_FILE";

/// Runs the program of `command`, with its arguments and in its folder. The peak is in bytes.
pub fn measure(command: &Command, [stdin, stdout, stderr]: [Stdio; 3]) -> (ExitStatus, u64) {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.arg(command.get_program()).args(command.get_args()).env(REPORT, report.path());
    copy.current_dir(command.get_current_dir().unwrap()).stdin(stdin).stdout(stdout).stderr(stderr);
    assert!(copy.status().unwrap().success());
    let (status, peak) = serde_json::from_reader(report).unwrap();
    (ExitStatus::from_raw(status), peak)
}

ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn run_and_report() {
        if let Some(report) = std::env::var_os(REPORT) {
            std::fs::write(report, serde_json::to_string(&run_arguments()).unwrap()).unwrap();
            std::process::exit(0);
        }
    }
}

#[expect(clippy::zombie_processes, reason = "`wait4` reaps the child")]
fn run_arguments() -> (i32, u64) {
    const UNIT: u64 = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    // Code is mapped in aligned runs of pages, so random addresses move a peak by up to 2 MiB.
    // SAFETY: it only sets a flag that the child inherits. A container may refuse it.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::personality(libc::ADDR_NO_RANDOMIZE as _)
    };
    let mut arguments = std::env::args_os().skip(1);
    let child = Command::new(arguments.next().unwrap()).args(arguments).env_remove(REPORT).spawn().unwrap();
    // SAFETY: all zeros is a valid `rusage`, and both pointers are to locals.
    unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0);
        (status, usage.ru_maxrss as u64 * UNIT)
    }
}
