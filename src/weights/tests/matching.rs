//! Usable weights load under any wrapping, and others are told for what they are.

use std::collections::HashMap;

use super::*;

const LAYERS: [&str; 4] = ["conv", "blocks.0.conv", "blocks.1.conv", "fc"];

type Named = HashMap<String, Tensor>;

/// Each layer's weight, filled with `first` plus the layer's place, under the name that `rename` makes.
fn tensors(first: f32, rename: impl Fn(&str) -> String) -> Named {
    let filled = |place: u8| Tensor::full(first + f32::from(place), (2, 2), &Device::Cpu).unwrap();
    (0..).zip(LAYERS).map(|(place, layer)| (rename(&format!("{layer}.weight")), filled(place))).collect()
}

fn with(mut all: Named, names: &[&str]) -> Named {
    all.extend(names.iter().map(|&name| (name.into(), Tensor::full(-1_f32, (2, 2), &Device::Cpu).unwrap())));
    all
}

fn file_of(tensors: &Named) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    candle_core::safetensors::save(tensors, file.path()).unwrap();
    file
}

fn model() -> Store {
    let mut parameters = Parameters::new();
    for layer in LAYERS {
        Linear::without_bias(&mut parameters, layer, 2, 2).unwrap();
    }
    store_of(parameters)
}

/// Gives the notices, once each layer is seen to hold its place.
fn load_file(path: &Path) -> Result<String> {
    let store = model();
    let notices = fill(&store, path.into(), Key::new(0))?;
    for (place, (parameter, _)) in store.parameters.iter().enumerate() {
        assert_eq!(store.weight(parameter).all_values()?, [place as f32; 4]);
    }
    Ok(notices.join("\n"))
}

fn load(tensors: &Named) -> Result<String> {
    load_file(file_of(tensors).path())
}

#[test]
fn wrappers_are_dropped_wherever_they_stand() {
    let renames: [fn(&str) -> String; 5] = [
        |name| format!("_orig_mod.module.{name}"),
        |name| name.replace(".conv", "._orig_mod.conv"),
        |name| name.replace(".conv", "._fsdp_wrapped_module._checkpoint_wrapped_module.conv"),
        |name| format!("my.own.module.prefix.{}", name.replace("blocks", "blocks.module")),
        |name| name.replace(".weight", ".module.weight"),
    ];
    for rename in renames {
        assert_eq!(load(&tensors(0.0, rename)).unwrap(), "");
    }
}

#[test]
fn parts_under_different_prefixes_are_joined_with_a_notice() {
    for head in ["", "head."] {
        let rename =
            |name: &str| format!("{}{name}", if name.starts_with("fc") { head } else { "backbone." });
        assert!(load(&tensors(0.0, rename)).unwrap().contains("`backbone.` and"));
    }
}

#[test]
fn extra_tensors_are_named_and_passed_over() {
    let extras = ["criterion.weight", "model.aux.fc.weight"];
    let all = with(tensors(0.0, |name| format!("model.{name}")), &extras);
    let notices = load(&all).unwrap();
    assert!(extras.iter().all(|name| notices.contains(name)), "{notices}");
    let buffers = ["blocks.0.conv.num_batches_tracked", "blocks.1.rotary.inv_freq"];
    assert_eq!(load(&with(tensors(0.0, str::to_owned), &buffers)).unwrap(), "");

    let exact = Matched::exact(file_of(&all).path(), &model().parameters);
    assert_refused(exact, &["the model has no `criterion.weight`"]);
}

#[test]
fn of_two_copies_the_trained_one_is_taken_whole() {
    for [main, other] in [["model.", "ema."], ["", "a."], ["student.", "teacher."], ["online_net.", "ema."]] {
        let mut all = tensors(0.0, |name| format!("{main}{name}"));
        all.extend(tensors(10.0, |name| format!("{other}{name}")));
        assert!(load(&all).unwrap().contains(&format!("`{other}fc.weight`")));
    }
    let mut all = tensors(0.0, |name| format!("model.{name}"));
    all.extend(tensors(10.0, |name| format!("ema.{name}")));
    all.remove("ema.conv.weight");
    all.remove("model.fc.weight");
    assert!(load(&all).unwrap_err().to_string().contains("`fc.weight` [2, 2] is missing"));
}

#[test]
fn a_deeper_or_otherwise_built_model_is_refused() {
    for extra in [
        "blocks.2.conv.weight",
        "blocks.10.conv.weight",
        "blocks.0.gate.weight",
        "conv.bias",
        "fc.weight_scale",
        "fc.lora_A.weight",
    ] {
        let extra = format!("net.{extra}");
        let all = with(tensors(0.0, |name| format!("net.{name}")), &[&extra]);
        assert_refused(load(&all), &[&format!("the model has no `{extra}`")]);
    }
    // A third block does not stand in for the first layer, which has the same last parts.
    let mut all = with(tensors(0.0, str::to_owned), &["blocks.2.conv.weight"]);
    all.remove("conv.weight");
    assert!(load(&all).unwrap_err().to_string().contains("`conv.weight` [2, 2] is missing"));
}

#[test]
fn a_file_with_nothing_of_the_model_is_told_for_what_it_is() {
    let cases = [
        ("fc.weight.first_moment", "an optimizer's state"),
        ("base_model.model.q_proj.lora_A.weight", "a LoRA adapter"),
        ("transformer.h.0.attn.c_attn.weight", "a GPT-2"),
        ("images", "the file's names are"),
    ];
    for (name, words) in cases {
        assert_refused(load(&with(Named::new(), &[name])), &[name, words, "`conv.weight`"]);
    }
}

#[test]
fn a_training_scripts_file_loads_whatever_else_it_holds() {
    let load = |bytes: &[u8]| load_file(file_with(bytes).path());
    let notices = load(include_bytes!("../fixtures/nested.pth")).unwrap();
    assert!(notices.contains("`trained.`") && notices.contains("`optimizer.state.0.exp_avg`"), "{notices}");
    assert_eq!(load(include_bytes!("../fixtures/beside.pth")).unwrap(), "");
    let optimizer = include_bytes!("../fixtures/optimizer.pth");
    assert_refused(load(optimizer), &["an optimizer's state", "`state.0.exp_avg`"]);
}

#[test]
fn mapped_rows_are_moved_across_pieces_and_the_rest_start_as_in_a_new_model() {
    // Both a stored row and a fresh one straddle two pieces.
    const WIDTH: usize = crate::params::PIECE / 2 + 7;
    let stored =
        Tensor::arange(0_f32, 3.0 * WIDTH as f32, &Device::Cpu).unwrap().reshape((3, WIDTH)).unwrap();
    let file = file_of(&[("fc.weight".into(), stored.clone())].into());
    let mut parameters = Parameters::new();
    Linear::without_bias(&mut parameters, "fc", WIDTH, 4).unwrap();
    let weight = parameters.find("fc.weight").unwrap();
    let store = store_of(parameters);
    store.initialise(weight, Key::new(5), |_| ()).unwrap();
    let fresh = store.weight(weight).all_values().unwrap();

    let origins = vec![RowMap::FRESH, 2, 0, RowMap::FRESH];
    let map = RowMap { parameters: &["fc.weight"], stored_rows: 3, origins };
    store.initialise(weight, Key::new(6), |_| ()).unwrap();
    fill(&store, Weights::from(file.path()).row_maps(vec![map]), Key::new(5)).unwrap();
    let stored = stored.to_vec2::<f32>().unwrap();
    let expected = [&fresh[..WIDTH], &stored[2], &stored[0], &fresh[3 * WIDTH..]].concat();
    assert!(store.weight(weight).all_values().unwrap() == expected);
}

#[test]
fn shards_of_pytorch_files_load_by_their_index() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    write("one.bin", include_bytes!("../fixtures/shard-1.bin"));
    write("two.bin", include_bytes!("../fixtures/shard-2.bin"));
    let index = br#"{"weight_map": {"conv.weight": "one.bin", "fc.weight": "two.bin"}}"#;
    write("pytorch_model.bin.index.json", index);
    assert_eq!(load_file(folder.path()).unwrap(), "");
    std::fs::remove_file(folder.path().join("two.bin")).unwrap();
    assert!(load_file(folder.path()).unwrap_err().to_string().contains("two.bin"));
}
