//! What a message says is true, and no file's name can pass for a line of it.

use super::{Folder, translator};

fn output(folder: &Folder, arguments: &[&str]) -> String {
    let output = folder.command_on_cpu("").args(arguments).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn predict_refuses_a_kind_that_takes_other_examples_than_the_checkpoint() {
    let folder = translator();
    folder.feed("config.toml").expect(0, &[]);
    let refusal = folder.feed("predict run a --set model.kind=char-rnn --set data.kind=text");
    refusal.expect(2, &["saved by another kind of model than char-rnn"]);
}

#[test]
fn a_line_end_or_a_tab_in_a_name_is_printed_as_an_escape() {
    const NAME: &str = "one\ntwo\tthree";
    let folder = translator();
    folder.write(&format!("{NAME}.tsv"), b"caf\xe9 b\tc\nb\td c\n");
    let other_encoding = format!("data.train={NAME}.tsv");
    let missing_file = format!("data.train={NAME}.csv");
    let run_folder = format!("checkpoint.dir={NAME}");
    let commands: [&[&str]; 6] = [
        &[&format!("{NAME}.toml")],
        &["plan", "config.toml", "--set", &other_encoding],
        &["plan", "config.toml", "--set", &missing_file],
        &["config.toml", "--set", &run_folder, "--resume"],
        &["config.toml", "--set", &run_folder, "--resume"],
        &["eval", NAME],
    ];
    for arguments in commands {
        let said = output(&folder, arguments);
        assert!(said.contains(r"one\ntwo\tthree") && !said.contains(NAME), "{arguments:?}: {said}");
    }
}
