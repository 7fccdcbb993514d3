//! Whatever happens to a run, it goes on as if nothing had, and nothing saved is lost.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::{Value, json};

use super::{edit, reversing};
use crate::folder::Folder;

const LAST: &str = "run/step-00000012";

/// Starts the command, and returns once it has warmed up.
pub fn start(mut command: Command) -> Child {
    let mut child = command.spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap())
        .lines()
        .find(|line| line.as_ref().unwrap().starts_with("warm-up: peak"));
    child
}

/// Changes a checkpoint's JSON, and its checksum to match.
fn forge(folder: &Folder, checkpoint: &str, change: impl FnOnce(&mut Value)) {
    edit(&folder.path(checkpoint).join("checkpoint.json"), |bytes| {
        let mut state = serde_json::from_slice(bytes).unwrap();
        change(&mut state);
        *bytes = state.to_string().into_bytes();
        let line = format!("{:08x} {} checkpoint.json\n", crc32fast::hash(bytes), bytes.len());
        edit(&folder.path(checkpoint).join("checksums.txt"), |list| drop(list.splice(..0, line.bytes())));
    });
}

#[test]
fn a_run_killed_at_any_moment_ends_bit_identical_to_an_unbroken_one() {
    let (folder, long) = (reversing(), "config.toml --set train.steps=150 --set checkpoint.every=2");
    // From the highest loss scale, so that it falls while the run is being killed.
    folder.run("config.toml --set train.steps=0").expect(0, &[]);
    forge(&folder, "run/step-00000000", |state| state["progress"]["scaler"]["scale"] = json!(1 << 24));
    let unbroken =
        folder.run(&format!("{long} --json --resume-from run --set checkpoint.dir=unbroken")).json();
    assert!(unbroken["skipped_steps"].as_u64() > Some(0), "the loss scale should have had to fall");
    let mut kills = 0;
    // Saving takes about as long as the steps between two saves, so many of these land in it.
    for micros in (1..=25).map(|turn| turn * 7919 % 15_000) {
        let mut child = start(folder.command(&format!("{long} --resume")));
        std::thread::sleep(Duration::from_micros(micros));
        child.kill().unwrap();
        kills += u32::from(child.wait().unwrap().code().is_none());
    }
    let resumed = folder.run(&format!("{long} --resume --json")).expect(0, &["run/step-"]);
    assert!(kills >= 5 && !resumed.stderr.contains("damaged"), "{kills} kills: {resumed:#?}");
    assert_eq!(resumed.json()["validation"], unbroken["validation"]);
    assert!(folder.state("run/step-00000150") == folder.state("unbroken/step-00000150"));

    let lines = std::fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap();
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=150));
    assert!(lines.iter().map(|line| &line["loss"]).eq(unbroken["losses"].as_array().unwrap()));
    assert_eq!(lines[149]["validation"], unbroken["validation"]);
}

#[test]
fn a_resnet_resumes_bit_identical_inside_the_minimum_budget() {
    let folder = Folder::with_config(
        r#"model = { kind = "resnet18", classes = 3, freeze = ["conv1"] }
        data = { kind = "synthetic", image_size = 16, batch_size = 4, validation_fraction = 0.1 }
        optimizer = { momentum = 0.9 }
        train = { steps = 2 }
        plan = { budget = "min" }
        checkpoint = { dir = "run", every = 1 }"#,
    );
    for arguments in ["", "--resume-from run/step-00000001 --set checkpoint.dir=again"] {
        let outcome = folder.run(&format!("config.toml --json {arguments}"));
        assert!(Some(outcome.peak) <= outcome.json()["budget_bytes"].as_u64(), "{outcome:#?}");
    }
    assert!(folder.state("run/step-00000002") == folder.state("again/step-00000002"));
}

#[test]
fn ctrl_c_and_sigterm_save_and_exit_130() {
    let (folder, endless) =
        (reversing(), "config.toml --json --resume --set train.steps=9999999 --set checkpoint.every=9999999");
    let mut done = 0;
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let mut child = folder.command(endless).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().starts_with("step "));
        // Twice, as `timeout` sends it. SAFETY: the child has not been reaped, so the id is still its own.
        (0..2).for_each(|_| assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0));
        let output = child.wait_with_output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        done += report["losses"].as_array().unwrap().len();
        assert_eq!(
            (output.status.code(), &report["checkpoint"]),
            (Some(130), &json!(format!("run/step-{done:08}")))
        );
    }
}

#[test]
fn a_restart_loop_can_always_pass_resume() {
    let (folder, default) = (reversing(), "config.toml --json --set checkpoint.dir=");
    let first = folder.run(&format!("{default} --resume")).expect(0, &["starts afresh"]).json();
    let again = folder.run(&format!("{default} --resume")).expect(0, &["already finished"]).json();
    assert_eq!((&again["losses"], &again["validation"]), (&json!([]), &first["validation"]));
    assert_eq!(again["checkpoint"], "checkpoints/config/step-00000012");

    assert_eq!(folder.run(default).json()["checkpoint"], "checkpoints/config-2/step-00000012");
    let longer = folder.run(&format!("{default} --resume --set train.steps=13")).json();
    assert_eq!(longer["checkpoint"], "checkpoints/config-2/step-00000013");
    folder.write("config-2.toml", super::CONFIG);
    folder.run("config-2.toml --resume --set checkpoint.dir=").expect(0, &["starts afresh"]);
}

#[test]
fn the_newest_and_the_best_checkpoints_are_kept() {
    let folder = reversing();
    // Training writes numbers backwards, so the better it gets, the worse it does on these.
    folder.write("valid.tsv", "12\t99999\n34\t99999\n");
    let outcome = folder.run("config.toml --json --set train.steps=40 --set train.validate_every=3");
    let measured = outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("validation at step ")?.split_once(": loss "));
    let step: u32 = measured.min_by_key(|entry| entry.1).unwrap().0.parse().unwrap();
    assert_eq!(folder.list("run"), [step, 36, 40].map(|step| format!("step-{step:08}")));
    assert_eq!(outcome.json()["best_checkpoint"], format!("run/step-{step:08}"));
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_is_resumed() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    let whole = folder.state(LAST);
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 4] = [
        ("model.safetensors", |bytes| bytes.truncate(1000)),
        ("optimizer.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1),
        ("checkpoint.json", |bytes| bytes[14] ^= 2),
        ("checksums.txt", Vec::clear),
    ];
    for (file, damage) in damages {
        let file = format!("{LAST}/{file}");
        edit(&folder.path(&file), damage);
        folder.run(&format!("config.toml --resume-from {LAST}")).expect(2, &[&file, "damaged"]);
        folder
            .run("config.toml --resume")
            .expect(0, &["warning", &file, "at step 8 of 12", "damaged-step-00000012"]);
        assert!(folder.state(LAST) == whole);
    }
    for step in folder.list("run") {
        std::fs::remove_file(folder.path("run").join(step).join("labels.json")).unwrap();
    }
    folder.run("config.toml --resume").expect(2, &["none of this run's checkpoints is whole"]);
}

#[test]
fn a_run_is_replaced_only_on_request_and_only_once_the_new_one_starts() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    folder.write("run/notes.txt", "mine");
    folder.write("run/step-00000008/plot.png", "mine");
    let before = (folder.list("run"), folder.state(LAST));
    folder.run("config.toml").expect(2, &["already holds a run", "--resume", "--overwrite"]);
    folder.run("config.toml --overwrite --budget 1MiB").expect(3, &[]);
    folder.run("config.toml --overwrite --set model.weights=absent.pth").expect(2, &["absent.pth"]);
    folder.run("plan config.toml --overwrite").expect(0, &[]);
    assert!((folder.list("run"), folder.state(LAST)) == before);

    folder.run("config.toml --overwrite --set train.steps=2").expect(0, &[]);
    assert_eq!(folder.list("run"), ["leftover-step-00000008", "notes.txt", "step-00000002"]);
    assert_eq!(folder.list("run/leftover-step-00000008"), ["plot.png"]);
}

#[test]
fn going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    folder.run("config.toml --resume-from run/step-00000008").expect(0, &["superseded-step-00000012"]);
    assert!(folder.state(LAST) == folder.state("run/superseded-step-00000012"));
}

#[test]
fn a_second_process_in_a_folder_is_refused() {
    let folder = reversing();
    let mut first = start(folder.command("config.toml --set train.steps=9999999"));
    let others = ["", "--resume", "--overwrite"].map(|flag| folder.run(&format!("config.toml {flag}")));
    let survived = first.try_wait().unwrap().is_none();
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(
        survived && others.iter().all(|o| o.status == 2 && o.stderr.contains("another process")),
        "{others:#?}"
    );
}

#[test]
fn another_model_data_or_optimizer_is_refused_but_moved_data_is_not() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    let text = std::fs::read_to_string(folder.path("train.tsv")).unwrap();
    folder.write("moved.tsv", &text);
    folder.write("longer.tsv", format!("{text}1\t1\n"));
    folder.write("renamed.tsv", text.replace('7', "x"));
    let resume =
        |setting: &str| folder.run(&format!("config.toml --resume --set train.steps=13 --set {setting}"));
    resume("model.hidden=9").expect(2, &["model.hidden was 8 and is now 9"]);
    resume("seed=1").expect(2, &["seed was 0"]);
    resume("optimizer.kind=sgd").expect(2, &["optimizer.kind"]);
    resume("data.train=longer.tsv").expect(2, &["had 37 training", "now has 38"]);
    resume("data.train=renamed.tsv").expect(2, &["vocabulary"]);
    resume("data.train=moved.tsv").expect(0, &["at step 12 of 13"]);
}

#[test]
fn a_saved_schedule_is_reused_only_if_it_is_valid_and_still_asked_for() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    let first_block = |flags: &str| {
        let resume = "config.toml --json --resume --set train.steps=13 --set checkpoint.save=false";
        folder.run(&format!("{resume} {flags}")).json()["plan"]["blocks"][0].take()
    };
    let planned = first_block("");
    assert_eq!(planned["forward_passes"], 1);
    // A schedule that the planner would not choose: it runs the first stage twice.
    forge(&folder, LAST, |state| {
        let actions = state["schedule"]["actions"].as_array_mut().unwrap();
        let record = std::mem::replace(&mut actions[0], json!({ "advance": { "from": 0, "to": 1 } }));
        actions.insert(actions.len() - 1, record);
    });
    assert_eq!(first_block("")["forward_passes"], 2);
    assert_eq!(first_block("--budget 1GiB")["forward_passes"], 1);
    assert_eq!(first_block("--mode baseline")["dtype"], "f32");
    forge(&folder, LAST, |state| state["schedule"]["actions"][0]["advance"]["to"] = json!(999));
    assert_eq!(first_block(""), planned);
}

#[test]
fn a_folder_that_cannot_take_a_checkpoint_is_refused_before_training() {
    let folder = reversing();
    folder
        .run("config.toml --set checkpoint.dir=train.tsv/run")
        .expect(2, &["train.tsv/run", "cannot write"]);
    let endless = "--set train.steps=1000000000 --set checkpoint.every=1 --set checkpoint.keep=1000000000";
    folder.run(&format!("config.toml {endless}")).expect(1, &["disk is too full"]);
    assert!(!folder.path("run").exists());
}

#[test]
fn a_save_that_fails_leaves_the_one_before_whole() {
    let folder = reversing();
    folder.run("config.toml").expect(0, &[]);
    let before = (folder.list("run"), folder.state(LAST));
    // One byte too few, which the check before training cannot see.
    let most = folder.path(LAST).join("optimizer.safetensors").metadata().unwrap().len() - 1;
    let mut command = folder.command("config.toml --resume --set train.steps=16");
    // SAFETY: `setrlimit` may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            match libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: most, rlim_max: most }) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        })
    };
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && said.contains("cannot save step 16") && said.contains(LAST),
        "{said}"
    );
    assert!((folder.list("run"), folder.state(LAST)) == before);
}
