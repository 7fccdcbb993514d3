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

fn labels_of(batches: impl Iterator<Item = Result<HostBatch>>) -> Vec<u32> {
    let labels = |batch: Result<HostBatch>| match batch.unwrap() {
        HostBatch::Pixels { labels, .. } => labels,
        other => panic!("{other:?}"),
    };
    batches.flat_map(labels).collect()
}

fn epoch(data: &Data, number: u64) -> Vec<u32> {
    let batches = data.batches_per_epoch();
    labels_of((0..batches).map(|index| data.train_batch(number * batches + index)))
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
    let unbroken: Vec<_> = Prefetch::new(Arc::new(open()), Split::Train, 0..8).map(Result::unwrap).collect();
    assert_eq!(unbroken.len(), 8);
    for (step, batch) in unbroken.iter().enumerate().rev() {
        assert_eq!(&open().train_batch(step as u64).unwrap(), batch);
    }
}

#[test]
fn augmentation_changes_training_batches_and_never_validation_ones() {
    let [plain, augmented] = [false, true].map(|augment| {
        numbered(8, &format!("data.shuffle=false data.validation_fraction=0.5 data.augment={augment}"))
            .unwrap()
    });
    assert_eq!(plain.train_batch(0).unwrap(), plain.train_batch(1).unwrap());
    assert_ne!(augmented.train_batch(0).unwrap(), augmented.train_batch(1).unwrap());
    assert_eq!(augmented.validation_batch(0).unwrap(), plain.validation_batch(0).unwrap());
}

#[test]
fn held_out_rows_are_never_trained_on() {
    let data = Arc::new(numbered(30, "data.validation_fraction=0.2").unwrap());
    let held_out = labels_of(Prefetch::new(data.clone(), Split::Validation, 0..data.validation_batches()));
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
    assert_eq!(batches.next().unwrap().unwrap(), data.train_batch(5).unwrap());
    drop(batches);
    assert_eq!(Arc::strong_count(&data), 1);
}

#[test]
fn synthetic_batches_are_full_and_in_range() {
    let folder = Folder::new();
    let data = folder.open("data.kind=synthetic data.image_size=3,5 data.batch_size=2").unwrap();
    assert_eq!(data.task(), Task::Images { classes: 1000, height: 3, width: 5, floats: false });
    assert!(matches!(data.train_batch(0).unwrap(), HostBatch::Pixels { pixels, .. } if pixels.len() == 90));
    assert_eq!(data.validation_batches(), 0);

    let settings = "model.kind=seq2seq model.vocab=5 data.kind=synthetic data.validation_fraction=0.1";
    let data = folder.open(settings).unwrap();
    let HostBatch::Tokens { mut source, target, rows } = data.train_batch(0).unwrap() else { panic!() };
    assert!(source != target && (source.len(), target.len(), rows) == (1600, 1600, 32));
    source = sorted(source);
    source.dedup();
    assert_eq!((source, data.validation_batches()), (vec![2, 3, 4], 1));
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
