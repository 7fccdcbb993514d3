//! Help, flags that have no effect, and the tables that answer questions.

use super::reversing;
use crate::folder::Folder;

#[test]
fn help_explains_the_modes_and_shows_only_a_commands_own_flags() {
    let folder = Folder::with_config("");
    let cases: [(&str, &[&str], &[&str]); 6] = [
        (
            "--help",
            &["mixed precision", "gradient checkpointing", "--resume", "completions"],
            &["--compared"],
        ),
        ("plan --help", &["mixed precision", "--sweep", "--report", "--set"], &["--resume", "--overwrite"]),
        ("help compare", &["--steps", "--budget"], &["--mode"]),
        ("predict -h", &["--length", "--budget"], &["--report", "--mode"]),
        ("inspect --help", &["--json"], &["--budget", "--device", "--set"]),
        ("init --help", &["KIND"], &["--json"]),
    ];
    for (arguments, shown, hidden) in cases {
        let help = folder.run(arguments).expect(0, &[]).stdout;
        assert!(shown.iter().all(|word| help.contains(word)), "{help}");
        assert!(!hidden.iter().any(|word| help.contains(word)), "{help}");
    }
}

#[test]
fn a_flag_with_no_effect_draws_a_warning_before_or_after_the_command() {
    let folder = reversing();
    for arguments in
        ["--budget 1GiB init --report page.html --set a=1", "--report page.html --set a=1 init --budget 1GiB"]
    {
        let warnings = ["--budget has no effect on `init`", "--report has no effect", "--set has no effect"];
        assert_eq!(folder.run(arguments).expect(0, &warnings).stderr.lines().count(), 3);
    }
    folder.run("plan config.toml --resume").expect(0, &["warning: --resume has no effect on `plan`"]);
    assert!(!folder.run("--json plan config.toml --device cpu --mode amp").stderr.contains("warning"));
    folder.run("config.toml --set train.steps=0").expect(0, &[]);
    folder.run("predict run 12 --temperature 1").expect(0, &["--temperature has no effect on a seq2seq"]);
    assert_eq!(folder.run("predict run 12").expect(0, &[]).stderr, "");
    assert!(!folder.path("page.html").exists());
}

#[test]
fn settings_before_and_after_the_command_both_apply() {
    let arguments = "--set plan.mode=amp --set plan.half=f16 plan config.toml --json --set plan.half=bf16";
    let plan = reversing().run(arguments).json();
    assert!(plan["mode"] == "amp" && plan["blocks"][0]["dtype"] == "bf16", "{plan}");
}

#[test]
fn an_unknown_command_is_named_as_one() {
    let folder = reversing();
    folder.run("trian config.toml").expect(2, &["unknown command `trian`", "did you mean `train`?"]);
    folder
        .run("--budget min evaluate run")
        .expect(2, &["unknown command `evaluate`", "did you mean `eval`?"]);
    folder.run("serve").expect(2, &["unknown command `serve`", "the commands are train, plan"]);
    std::fs::copy(folder.path("config.toml"), folder.path("serve")).unwrap();
    folder.run("serve --set train.steps=0").expect(0, &[]);
}

#[test]
fn each_shell_gets_a_script_with_the_commands_and_their_flags() {
    let folder = Folder::with_config("");
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = folder.run(&format!("completions {shell}")).expect(0, &[]).stdout;
        assert!(
            ["ckpt-train", "predict", "max-batch", "budget"].iter().all(|word| script.contains(word)),
            "{script}"
        );
    }
}

#[test]
fn compare_takes_its_steps_and_gives_a_budget_that_holds_each_mode() {
    let folder = reversing();
    let compared = folder.run("compare config.toml --json --steps 2").json();
    for row in compared["runs"].as_array().unwrap() {
        let flags =
            format!("--mode {} --budget {}", row["mode"].as_str().unwrap(), row["needed_budget_bytes"]);
        let outcome = folder.run(&format!("config.toml --json --overwrite --set train.steps=2 {flags}"));
        assert_eq!(outcome.json()["losses"][1], row["final_loss"]);
        let [peak, minimum, needed] = ["peak_bytes", "minimum_budget_bytes", "needed_budget_bytes"]
            .map(|key| row[key].as_u64().unwrap());
        assert!(peak <= needed && minimum <= needed, "{row}");
    }
}

#[test]
fn a_sweep_marks_the_plan_that_the_given_budget_gets() {
    let folder = Folder::with_config(
        "model.kind = 'resnet18'\ndata = { kind = 'synthetic', image_size = 96, batch_size = 64 }",
    );
    let sweep = folder.run("plan config.toml --sweep --json").json()["sweep"].take();
    let rows = sweep.as_array().unwrap();
    let mib = rows[rows.len() / 2]["budget_bytes"].as_u64().unwrap() >> 20;
    let table = folder.run(&format!("plan config.toml --sweep --budget {mib}MiB")).stdout;
    let marked: Vec<&str> = table.lines().filter(|line| line.contains("your budget")).collect();
    assert!(marked.len() == 1 && marked[0].trim_start().starts_with(&format!("{mib} MiB")), "{table}");
    assert!(folder.run("plan config.toml --sweep --budget 1MiB").stdout.contains("is below the minimum"));
}
