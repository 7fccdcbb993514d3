//! Runs a test's body in a new process: a copy of this program that runs only that test.

use std::ops::Range;
use std::process::Command;

use ckpt_train::Result;

const CASE: &str = "CKPT_TRAIN_TEST_CASE";
/// A child prints this after its case. Its status proves nothing, since a filter that matches no test succeeds.
const FINISHED: &str = "the case ran to its end";

/// Runs `test` on each of `cases` in a new process, and gives what they all wrote on standard error.
pub fn each_alone(cases: Range<u64>, test: impl FnOnce(u64) -> Result<()>) -> String {
    if let Ok(case) = std::env::var(CASE) {
        test(case.parse().unwrap()).unwrap();
        println!("{FINISHED}");
        std::process::exit(0);
    }
    assert!(!cases.is_empty(), "there is no case to run");
    // The test harness names each thread after its test.
    let name = std::thread::current().name().unwrap().to_owned();
    let mut said = String::new();
    for case in cases {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &name, "--nocapture"]).env(CASE, case.to_string());
        let output = command.output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "case {case}: {}\n{stderr}", output.status);
        assert!(
            stdout.contains(FINISHED),
            "case {case} of `{name}` did not run to its end:\n{stdout}{stderr}"
        );
        said += &stderr;
    }
    said
}

pub fn alone(test: impl FnOnce() -> Result<()>) -> String {
    each_alone(0..1, |_| test())
}

#[test]
fn a_child_that_runs_no_test_fails_its_parent() {
    let misnamed =
        std::thread::Builder::new().name("no_such_test".into()).spawn(|| alone(|| Ok(()))).unwrap();
    let message = misnamed.join().unwrap_err().downcast::<String>().unwrap();
    assert!(
        message.contains("`no_such_test` did not run") && message.contains("running 0 tests"),
        "{message}"
    );
}

#[test]
#[should_panic(expected = "did not run to its end")]
fn a_child_that_exits_early_fails_its_parent() {
    alone(|| std::process::exit(0));
}
