use super::testing::{Folder, idx};
use super::*;
use crate::config::template;

/// `count` images, each labelled with its own row.
fn numbered(count: u8, settings: &str) -> Result<Data, String> {
    let pixels: Vec<u8> = (0..usize::from(count) * 16).map(|i| (i * 37) as u8).collect();
    let folder = Folder::new()
        .with("images", idx(8, &[count.into(), 4, 4], &pixels))
        .with("labels", idx(8, &[count.into()], &(0..count).collect::<Vec<_>>()));
    folder.open(&format!("data.kind=idx data.train=@images data.batch_size=4 {settings}"))
}

fn epoch(data: &Data, number: u64) -> Vec<u32> {
    let batches = data.batches_per_epoch();
    (0..batches).flat_map(|index| data.train_values(number * batches + index).remove(1)).collect()
}

fn sorted(mut rows: Vec<u32>) -> Vec<u32> {
    rows.sort_unstable();
    rows
}

#[test]
fn each_epoch_and_seed_has_every_row_once_in_an_order_of_its_own() {
    let data = numbered(22, "").unwrap();
    let other = numbered(22, "seed=1").unwrap();
    let orders = [epoch(&data, 0), epoch(&data, 1), epoch(&other, 0)];
    assert!(orders[0] != orders[1] && orders[0] != orders[2]);
    let in_order = epoch(&numbered(22, "data.shuffle=false").unwrap(), 3);
    assert!(in_order.iter().copied().eq(0..22));
    assert!(orders.into_iter().all(|order| sorted(order) == in_order));
}

#[test]
fn a_batch_depends_only_on_the_config_and_its_step() {
    let open = || numbered(10, "data.augment=true").unwrap();
    let unbroken: Vec<_> = Prefetch::new(Arc::new(open()), Split::Train, 0..8).collect();
    assert_eq!(unbroken.len(), 8);
    for (step, batch) in unbroken.into_iter().enumerate().rev() {
        let data = open();
        assert_eq!(data.train_values(step as u64), data.values(batch));
    }
}

#[test]
fn augmentation_changes_training_batches_and_never_validation_ones() {
    let [plain, augmented] = [false, true].map(|augment| {
        numbered(8, &format!("data.shuffle=false data.validation_fraction=0.5 data.augment={augment}"))
            .unwrap()
    });
    assert_eq!(plain.train_values(0), plain.train_values(1));
    assert_ne!(augmented.train_values(0), augmented.train_values(1));
    assert_eq!(augmented.validation_values(0), plain.validation_values(0));
}

#[test]
fn held_out_rows_are_never_trained_on() {
    let data = Arc::new(numbered(30, "data.validation_fraction=0.2").unwrap());
    let batches = Prefetch::new(data.clone(), Split::Validation, 0..data.validation_batches());
    let held_out: Vec<u32> = batches.flat_map(|batch| data.values(batch).remove(1)).collect();
    assert_eq!(held_out.len(), 6);
    for number in 0..3 {
        assert!(sorted([epoch(&data, number), held_out.clone()].concat()).into_iter().eq(0..30));
    }
    assert!(numbered(2, "data.validation_fraction=0.9").err().unwrap().contains("leaves none of 2"));
}

#[test]
fn a_last_batch_of_one_image_is_dropped() {
    let data = numbered(9, "").unwrap();
    assert_eq!(epoch(&data, 0).len(), 8);
    assert!(data.notices().is_empty());
    assert_eq!(numbered(9, "data.batch_size=1").unwrap().batches_per_epoch(), 9);
    assert_eq!(numbered(3, "").unwrap().largest_batch(), 3);
    assert!(numbered(1, "").err().unwrap().contains("every example is of the class `0`"));
    assert!(numbered(2, "data.validation_fraction=0.5").err().unwrap().contains("only one image"));
}

#[test]
fn dropping_a_prefetch_ends_its_thread() {
    let data = Arc::new(numbered(8, "").unwrap());
    let mut batches = Prefetch::new(data.clone(), Split::Train, 5..u64::MAX);
    assert_eq!(data.values(batches.next().unwrap()), data.train_values(5));
    drop(batches);
    assert_eq!(Arc::strong_count(&data), 1);
}

#[test]
fn synthetic_batches_are_full_and_in_range() {
    let folder = Folder::new();
    let data = folder.open("data.kind=synthetic data.image_size=3,5 data.batch_size=2").unwrap();
    assert_eq!(data.task(), Task::Images { classes: 1000, height: 3, width: 5, floats: false });
    assert_eq!(data.train_batch(0).unwrap().tensors()[0].dims(), [2, 3, 5, 3]);
    assert_eq!(data.validation_batches(), 0);

    let settings = "model.kind=seq2seq model.vocab=5 data.kind=synthetic data.validation_fraction=0.1";
    let data = folder.open(settings).unwrap();
    let [source, target] = [0, 2].map(|tensor| data.first_rows(tensor));
    assert_ne!(source, target);
    assert!([&source, &target].iter().all(|rows| rows.len() == 32 && rows[0].len() == 50));
    let mut source = sorted(source.concat());
    source.dedup();
    assert_eq!((source, data.validation_batches()), (vec![2, 3, 4], 1));
}

/// Checkpoints hold a checksum of these, so their order can never change.
#[test]
fn a_fingerprint_has_each_side_an_example_at_a_time() {
    let folder = Folder::new().with("pairs", "a b b\tx\nb\ty y\n").with("text", "abcde");
    let cases: [(&str, &[u32]); 2] = [
        ("model.kind=seq2seq data.kind=pairs data.train=@pairs", &[4, 3, 3, 3, 0, 0, 4, 1, 0, 3, 3, 1]),
        ("model.kind=char-rnn data.kind=text data.train=@text data.max_length=2", &[0, 1, 2, 3, 1, 2, 3, 4]),
    ];
    for (settings, expected) in cases {
        let data = folder.open(&format!("{settings} data.shuffle=false")).unwrap();
        assert_eq!(data.fingerprint(&data.train_batch(0).unwrap()).unwrap().concat(), expected);
    }
}

#[test]
fn every_template_opens_its_sample_with_a_validation_part() {
    for kind in [None, Some("resnet50"), Some("seq2seq")] {
        let data =
            Folder::new().with("config.toml", template(kind).unwrap()).open("data.batch_size=100").unwrap();
        let batches = (data.batches_per_epoch(), data.validation_batches());
        if kind == Some("seq2seq") {
            assert_eq!(batches, (200, 10));
        } else {
            assert_eq!((batches, data.labels().class_name(9).as_str()), ((32, 5), "Ankle boot"));
        }
        assert_eq!(data.notices(), [""; 0]);
    }
}

#[test]
fn a_wrong_sample_is_refused_with_the_right_ones() {
    Folder::new().refuses("data.kind=idx data.train=sample:mnist", "sample:fashion-mnist and sample:cmudict");
    Folder::new().refuses("data.kind=idx data.train=sample:cmudict", "needs data.kind = \"pairs\"");
}
