//! Sound files give their values, and damaged ones an error.

mod matching;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::matching::Matched;
use super::*;
use crate::checkpoint::*;
use crate::layers::{BatchNorm, Conv2d, Linear};
use crate::params::{Role, Store};
use crate::random::Key;
use crate::testing::{assert_refused, cpu};
use crate::{Error, Parameters, Result};

const PLAIN: &[u8] = include_bytes!("fixtures/plain.pth");

fn store_of(parameters: Parameters) -> Store {
    Store::placed(Rc::new(parameters), &cpu(), &Default::default(), None).unwrap()
}

/// Fills every parameter, and gives the notices. What the file has no values for is drawn with `key`.
fn fill(store: &Store, weights: Weights, key: Key) -> Result<Vec<String>> {
    let matched = weights.fit(&store.parameters, None, false, &[])?;
    store.parameters.iter().try_for_each(|(parameter, _)| matched.load(store, parameter, key, None))?;
    Ok(matched.notices)
}

fn file_with(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

/// The model of `fixtures/make.py` has 2 channels and 3 classes.
fn store(channels: usize, classes: usize) -> Store {
    let mut p = Parameters::new();
    Conv2d::new(&mut p, "conv", 3, channels, 2).unwrap();
    BatchNorm::new(&mut p, "norm", channels).unwrap();
    Linear::new(&mut p, "fc", channels, classes).unwrap();
    store_of(p)
}

fn load_path(path: &Path, store: &Store) -> Result<Vec<String>> {
    let conventions = Conventions { classifier: Some("fc"), ..Conventions::NONE };
    fill(store, Weights::from(path).conventions(conventions), Key::new(0))
}

fn load(bytes: &[u8], store: &Store) -> Result<Vec<String>> {
    load_path(file_with(bytes).path(), store)
}

fn counts_up(store: &Store, prefix: &str) -> bool {
    let mut named = store.parameters.iter().filter(|entry| entry.1.name.starts_with(prefix));
    named.all(|(parameter, declared)| match declared.role {
        Role::Counter => store.counter(parameter).get() == 7,
        _ => store.weight(parameter).all_values().unwrap().iter().zip(0..).all(|(&x, i)| x == i as f32),
    })
}

/// A run's folder with one checkpoint of the counting weights.
fn saved_run() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let store = store(2, 3);
    load(PLAIN, &store).unwrap();
    let mut draft = RunFolder::claim(folder.path()).unwrap().unwrap().draft(5).unwrap();
    draft.add(MODEL, |out, path| write_tensors(out, path, &contents(&store))).unwrap();
    draft.add_json(STATE, &serde_json::json!({ "format": FORMAT })).unwrap();
    (folder, draft.commit().unwrap())
}

#[test]
fn a_state_dict_loads_whatever_its_types_strides_and_wrappers() {
    for file in [PLAIN, include_bytes!("fixtures/wrapped.pth")] {
        let store = store(2, 3);
        assert!(load(file, &store).unwrap().is_empty());
        assert!(counts_up(&store, ""));
    }
}

#[test]
fn the_old_pytorch_format_is_refused_with_a_remedy() {
    let legacy = include_bytes!("fixtures/legacy.pth");
    assert_refused(load(legacy, &store(2, 3)), &["before version 1.6", "torch.save"]);
}

#[test]
fn an_archive_with_too_many_members_is_refused_before_they_are_all_held() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for member in 0..100 {
        archive.start_file(format!("{member:0>50000}"), zip::write::SimpleFileOptions::default()).unwrap();
    }
    assert_refused(load(archive.finish().unwrap().get_ref(), &store(2, 3)), &["passes the limit"]);
}

#[test]
fn every_float_type_widens_as_candle_widens_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // Longer than a piece, and from below f8's smallest value to its largest.
    let values = (0..70_000).map(|i| (-1.0_f32).powi(i) * 448.0 * 0.9998_f32.powi(i));
    let values = Tensor::from_iter(values, &Device::Cpu).unwrap();
    let mut p = Parameters::new();
    let x = p.weight("x".into(), values.dims(), crate::params::Init::Constant(0.0)).unwrap();
    let store = store_of(p);
    let array = store.weight(x);
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16, DType::F8E4M3] {
        let narrow = values.to_dtype(dtype).unwrap();
        narrow.save_safetensors("x", file.path()).unwrap();
        StoredTensors::open(file.path()).unwrap().load("x", array).unwrap();
        let expected = narrow.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap();
        assert!(array.all_values().unwrap() == expected, "{dtype:?}");
    }
    values.to_dtype(DType::I64).unwrap().save_safetensors("x", file.path()).unwrap();
    assert_refused(StoredTensors::open(file.path()).unwrap().load("x", array), &["`x` is I64"]);
}

#[test]
fn a_classifier_of_another_size_is_replaced() {
    let store = store(2, 10);
    load(PLAIN, &store).unwrap();
    assert!(counts_up(&store, "conv") && counts_up(&store, "norm"));
    let drawn = store.array(store.parameters.find("fc.weight").unwrap()).read::<f32>().unwrap();
    assert!(drawn.iter().all(|x| *x != 0.0 && x.abs() < 1.0), "{drawn:?}");
}

#[test]
fn any_other_mismatch_names_the_tensor_and_both_shapes() {
    let message = load(PLAIN, &store(4, 3)).unwrap_err().to_string();
    let ending = "`conv.weight` is [2, 3, 2, 2] here, but [4, 3, 2, 2] in the model";
    assert!(message.ends_with(ending), "{message}");
}

#[test]
fn weights_are_found_in_a_run_a_checkpoint_or_a_plain_folder() {
    let ((run, checkpoint), plain) = (saved_run(), tempfile::tempdir().unwrap());
    std::fs::write(plain.path().join("mine.pth"), PLAIN).unwrap();
    for folder in [run.path(), &checkpoint, plain.path()] {
        let store = store(2, 3);
        load_path(folder, &store).unwrap();
        assert!(counts_up(&store, ""));
    }
    std::fs::write(plain.path().join("other.pth"), PLAIN).unwrap();
    assert!(load_path(plain.path(), &store(2, 3)).unwrap_err().to_string().contains("name one"));
}

#[test]
fn a_newer_format_is_refused_and_not_taken_for_damage() {
    let (run, _) = saved_run();
    let mut draft = RunFolder::claim(run.path()).unwrap().unwrap().draft(6).unwrap();
    draft.add_json(STATE, &serde_json::json!({ "format": FORMAT + 1 })).unwrap();
    draft.commit().unwrap();
    let newest = Checkpoint::find(run.path(), &[STATE], |damage| panic!("{damage}")).unwrap();
    assert!(newest.state::<serde_json::Value>().unwrap_err().to_string().contains("update ckpt-train"));
}

/// Some bytes overwritten, and perhaps the end cut off.
fn damage() -> impl Strategy<Value = (Vec<(Index, u8)>, Option<Index>)> {
    let byte = prop_oneof![any::<u8>(), b'0'..=b'9', Just(0xff)];
    (prop::collection::vec((any::<Index>(), byte), 1..4), prop::option::weighted(0.2, any::<Index>()))
}

fn damaged(mut bytes: Vec<u8>, (edits, cut): (Vec<(Index, u8)>, Option<Index>)) -> Vec<u8> {
    edits.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_state_dict_is_refused_or_gives_the_right_values(damage in damage()) {
        let store = store(2, 3);
        match load(&damaged(PLAIN.into(), damage), &store) {
            Ok(_) => prop_assert!(counts_up(&store, "")),
            Err(error) => prop_assert!(matches!(error, Error::Input(_)), "{error}"),
        }
    }

    #[test]
    fn a_damaged_checkpoint_is_named_or_gives_the_right_values(
        name in prop::sample::select(&[MODEL, STATE, "checksums.txt"][..]),
        damage in damage(),
    ) {
        let ((_run, folder), store) = (saved_run(), store(2, 3));
        let file = folder.join(name);
        std::fs::write(&file, damaged(std::fs::read(&file).unwrap(), damage)).unwrap();
        let state = Checkpoint::open(&folder).and_then(|checkpoint| checkpoint.state::<serde_json::Value>());
        match state.and_then(|state| load_path(&folder, &store).map(|_| state)) {
            Ok(state) => prop_assert!(counts_up(&store, "") && state["format"] == FORMAT),
            Err(Error::Input(message)) => {
                prop_assert!(message.contains("step-00000005") && message.contains("damaged"), "{message}");
            }
            Err(other) => prop_assert!(false, "{other}"),
        }
    }
}
