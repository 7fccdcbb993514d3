//! `optimizer.no_decay`.

use candle_core::{Device, Tensor};

use crate::folder::Folder;

#[test]
fn no_decay_spares_the_parameters_that_it_names_and_is_refused_when_it_names_none() {
    let folder = Folder::with_config(
        "[model]\nkind = 'seq2seq'\nvocab = 9\nembedding = 4\nhidden = 4\nattention = 4
        [data]\nkind = 'synthetic'\nbatch_size = 2\nmax_length = 3\n[optimizer]\nkind = 'sgd'\nlr = 0.1
        [train]\nsteps = 1",
    );
    let train = |run: &str, settings: &str| {
        let outcome =
            folder.run(&format!("config.toml --json --device cpu --set checkpoint.dir={run} {settings}"));
        outcome.json();
        let mut steps = folder.path(run).read_dir().unwrap().map(|entry| entry.unwrap().path());
        let file = steps.find_map(|step| Some(step.join("model.safetensors")).filter(|file| file.is_file()));
        (candle_core::safetensors::load(file.unwrap(), &Device::Cpu).unwrap(), outcome.stderr)
    };
    let (never, _) = train("never", "");
    let (always, _) = train("always", "--set optimizer.weight_decay=0.5");
    let (spared, _) = train("spared", "--set optimizer.weight_decay=0.5 --set optimizer.no_decay=Bias");
    let said =
        folder.run("config.toml --set optimizer.weight_decay=0.5 --set optimizer.no_decay=norm,Bias").stderr;
    assert!(said.contains("no parameter's name contains `norm`") && !said.contains("warm-up"), "{said}");

    let values = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    for (name, tensor) in &spared {
        let [same, other] = if name.contains("bias") { [&never, &always] } else { [&always, &never] };
        assert!(values(tensor) == values(&same[name]) && values(tensor) != values(&other[name]), "{name}");
    }
}
