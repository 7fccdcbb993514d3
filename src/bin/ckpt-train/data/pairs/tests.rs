use proptest::prelude::*;

use crate::data::testing::{Folder, damage, gzip, seeded, utf16};
use crate::data::{Data, Labels, Task};

const SETTINGS: &str = "model.kind=seq2seq data.kind=pairs data.shuffle=false";

fn open(name: &str, bytes: impl AsRef<[u8]>, settings: &str) -> Result<Data, String> {
    Folder::new().with(name, bytes).open(&format!("{SETTINGS} data.train=@{name} {settings}"))
}

/// The first batch, turned back into "source|target" texts.
fn texts(data: &Data) -> Vec<String> {
    let Labels::Text { tokens, source, .. } = data.labels().clone() else { panic!() };
    let mirrored = Labels::Text { tokens, target: source.clone(), source };
    let text =
        |(source, target): (Vec<u32>, Vec<u32>)| [mirrored.decode(&source), data.labels().decode(&target)];
    data.first_rows(0).into_iter().zip(data.first_rows(2)).map(|pair| text(pair).join("|")).collect()
}

#[test]
fn ids_follow_frequency_and_targets_gain_the_end_id() {
    let data = open("p.tsv", "a b b\tx\nb\ty y\n", "").unwrap();
    let task = Task::Sequences { source_vocab: 5, target_vocab: 5, source_length: 50, target_length: 50 };
    assert_eq!(data.task(), task);
    assert_eq!(data.train_values(0), [[4, 3, 3, 3, 0, 0], [1, 4, 1, 1, 3, 3], [4, 1, 0, 3, 3, 1]]);
    assert_eq!(data.labels().encode(" b  c a").unwrap(), [3, 2, 4]);
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = "oui, café\tsay \"yes\"\nnon\tno; never\n";
    let mut files = vec![("p.txt", utf16(&format!("\u{feff}{clean}"))), ("p.tsv.gz", gzip(clean.as_bytes()))];
    let spellings = [
        ("p.tsv", clean),
        ("p.tsv", "\u{feff}\r\noui, cafe\u{301} \tsay \"yes\"\t\r\n\t\r\nnon\tno;\u{a0}never"),
        ("p.tsv", "English\tFrench\n\"oui,\ncafé\"\t\"say \"\"yes\"\"\"\nnon\tno; never\n"),
        ("p.csv", "\"oui, café\", \"say \"\"yes\"\"\"\nnon,no; never\n"),
        ("p.csv", "sep=;\noui, café;say \"yes\"\nnon;\"no; never\"\n"),
        ("p.csv", "My pairs;;\n;;\n;oui, café;say \"yes\"\n;non;\"no; never\"\n"),
        (
            "p.csv",
            "Saved on Monday, by me\n\nid,Target,Source\n1,say \"yes\",\"oui, café\"\n2,no; never,non\n",
        ),
        (
            "p.jsonl",
            "{\"tgt\":\"say \\\"yes\\\"\",\"src\":\"oui, caf\\u00e9\"}\n\n{\"src\":\"non\",\"tgt\":\"no; never\"}",
        ),
        ("p.jsonl", "[\"oui, café\",\"say \\\"yes\\\"\"]\n[\"non\",\"no; never\"]"),
        (
            "p.json",
            "[\n [\"oui, café\",\n  \"say \\\"yes\\\"\"],\n {\"a\": \"non\", \"b\": \"no; never\"}\n]",
        ),
        (
            "p",
            "{\"id\":1,\"translation\":{\"fr\":\"oui, café\",\"en\":\"say \\\"yes\\\"\"}}\n{\"en\":\"no; never\",\"fr\":\"non\"}",
        ),
    ];
    files.extend(spellings.map(|(name, text)| (name, text.into())));
    for (name, bytes) in files {
        let shown = String::from_utf8_lossy(&bytes);
        let data = open(name, &bytes, "").unwrap_or_else(|message| panic!("{shown}: {message}"));
        assert_eq!(texts(&data), ["oui, café|say \"yes\"", "non|no; never"], "{shown}");
    }
}

#[test]
fn stray_quotes_in_a_tsv_swallow_no_rows() {
    let data = open("p.tsv", "\"Hello\ta\nthere\tb\nyou.\"\tc\n", "").unwrap();
    assert_eq!(texts(&data), ["\"Hello|a", "there|b", "you.\"|c"]);
}

#[test]
fn the_config_settles_what_the_file_leaves_open() {
    let cases = [
        ("n,a,b\n1,x,y\n", "data.columns=b,a", "y|x"),
        ("1,x,y,z\n", "data.columns=2,3", "x|y"),
        ("a,b\nx,y\n", "data.header=true", "x|y"),
        ("source,target\n", "data.header=false", "source|target"),
        ("x,y;z\n", "data.delimiter=;", "x,y|z"),
        ("\"x§\"§y\n", "data.delimiter=§", "x§|y"),
        ("\"x\",y\n", "data.quoted=false", "\"x\"|y"),
    ];
    for (text, settings, expected) in cases {
        assert_eq!(texts(&open("p.csv", text, settings).unwrap()), [expected]);
    }
    let russian = encoding_rs::WINDOWS_1251.encode("да\tyes").0;
    assert_eq!(texts(&open("p.tsv", &russian, "data.encoding=windows-1251").unwrap()), ["да|yes"]);
    assert!(open("p.tsv", &russian, "").err().unwrap().starts_with("p.tsv:1: this is not UTF-8 text"));
}

#[test]
fn each_fault_names_its_line_and_cause() {
    let cases = [
        ("p.tsv", "a\tb\n\nc\td\te\n", "p.tsv:3: expected 2 tab-separated fields, found 3; quote the text"),
        ("p.tsv", "a\tb\r\nc d\r\n", "p.tsv:2: expected 2 tab-separated fields, found 1"),
        ("p.tsv", "a b\nc d\n", "p.tsv:1: expected 2 tab-separated fields, found 1"),
        ("p.csv", "1,a,b\n2,c,d\n", "p.csv:1: expected 2 comma-separated fields, found 3"),
        ("p.csv", "a,b\n\"c,d\ne,f\n", "p.csv:2: a quote is never closed"),
        ("p.csv", "a,b\n\"c\" d,e\n", "p.csv:2: text follows a closing quote"),
        ("p.csv", "a;b;0,5\n", "p.csv: its fields could be comma-separated or semicolon-separated"),
        ("p.csv", "mot,sens\nle chat,the cat", "p.csv:1: this row is unlike the next; set data.header"),
        ("p.csv", "instruction,input,output\nAdd,1 and 2,3", "p.csv: `instruction` holds text too"),
        ("p.csv", "\n\n", "p.csv: it holds no pair"),
        ("p.jsonl", "[\"a\",\"b\"]\n{\"a\":\n", "p.jsonl:2: this row is not valid JSON: the file ends"),
        ("p.jsonl", "{\"a\":\"\",\"b\":\"\",\"c\":\"\"}", "p.jsonl:1: cannot tell the source"),
        (
            "p.jsonl",
            "{\"a\":\"x\",\"b\":\"y\"}\n{\"a\":\"x\"}",
            "p.jsonl:2: expected the fields [\"a\",\"b\"]",
        ),
        ("p.csv", "a,b\n\"c\nd\",e\n\n\"f\"g\",h\n", "p.csv:5: text follows a closing quote"),
    ];
    for (name, text, expected) in cases {
        let message = open(name, text, "").err().unwrap_or_else(|| panic!("no error; expected {expected}"));
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn long_rows_are_truncated_or_dropped_with_a_count() {
    let text = "a b c\tx y\na b c d\tx\na\tx y z\n\tx\n";
    let truncated = open("p.tsv", text, "data.max_length=3").unwrap();
    assert_eq!(texts(&truncated), ["a b c|x y", "a b c|x", "a|x y"]);
    truncated.assert_notices(&[
        "truncated 2 rows longer than data.max_length = 3, the first on line 2",
        "skipped 1 row with an empty source or target, the first on line 4",
    ]);

    let dropped = open("p.tsv", text, "data.max_length=3 data.too_long=drop").unwrap();
    assert_eq!(texts(&dropped), ["a b c|x y"]);
    dropped.assert_notices(&["dropped 2 rows"]);
}

#[test]
fn characters_keep_one_space_between_words() {
    let data = open("p.tsv", "né  né\t你 好\n", "data.tokens=characters").unwrap();
    assert_eq!(data.labels().encode("né n").unwrap(), [3, 4, 5, 3]);
    assert_eq!(texts(&data), ["né né|你 好"]);
}

#[test]
fn rare_and_held_out_tokens_are_unknown() {
    assert_eq!(texts(&open("p.tsv", "a b b\tx\n", "model.vocab=4").unwrap()), ["<unk> b b|x"]);
    let data = open("p.tsv", "a\tx\nb\ty\n", "data.validation_fraction=0.5").unwrap();
    assert_eq!(data.validation_values(0), [&[2][..], &[1, 2], &[2, 1]]);
}

#[test]
fn saved_labels_give_other_data_the_same_ids() {
    let first = open("p.tsv", "ab\txy\n", "data.tokens=characters").unwrap();
    let saved: Labels = serde_json::from_str(&serde_json::to_string(first.labels()).unwrap()).unwrap();
    let folder = Folder::new().with("p.tsv", "bca\ty\n");
    let second = folder.reopen(&format!("{SETTINGS} data.train=@p.tsv"), Some(saved)).unwrap();
    assert_eq!(second.labels(), first.labels());
    assert_eq!(second.train_values(0), [&[4, 2, 3][..], &[1, 4], &[4, 1]]);
}

#[test]
fn bucketing_keeps_every_row_and_saves_padding() {
    let text: String = (0..1003).map(|row| format!("w{row}\t{}\n", "x ".repeat(1 + row * 7 % 20))).collect();
    let [plain, bucketed] = [false, true].map(|bucket| {
        let data = open("p.tsv", &text, &format!("data.shuffle=true data.batch_size=8 data.bucket={bucket}"))
            .unwrap();
        let mut words = Vec::new();
        let mut cells = 0;
        for step in 0..data.batches_per_epoch() {
            let [source, _, target] = data.train_values(step).try_into().unwrap();
            words.extend(source);
            cells += target.len();
        }
        words.sort_unstable();
        assert!(words.into_iter().eq(3..1006));
        cells
    });
    assert!(bucketed * 3 < plain * 2, "{bucketed} against {plain}");
}

#[test]
fn memory_is_the_same_with_a_hundred_times_the_rows() {
    let [few, many] = [100, 10_000].map(|rows| open("p.tsv", "a b\tc\n".repeat(rows), "").unwrap());
    assert_eq!((few.resident_bytes(8), few.opening_bytes()), (many.resident_bytes(8), many.opening_bytes()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damaged_text_is_refused_or_wholly_readable(json: bool, damage in damage()) {
        let text = if json { "{\"a\":\"é\",\"b\":\"y\"}\n[\"x\",\"y\"]" } else { "T\nsrc,tgt\n\"é,\",b\nc,d\n" };
        let mut bytes = text.as_bytes().to_vec();
        damage.apply(&mut bytes);
        Folder::new().with("p", bytes).reads_or_refuses(&format!("{SETTINGS} data.train=@p"));
    }
}
