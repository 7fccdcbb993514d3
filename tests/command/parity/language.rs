//! The language models against Transformers and PyTorch, whose figures `language.py` recorded.

use super::*;

/// One step at a rate of one, so that each change is a gradient.
fn check_transformer(name: &str, dims: [usize; 2]) {
    let sizes = fixture(&format!("{name}.json"));
    let config = format!("kind = 'causal-lm'\nconfig = '{sizes}'\n[optimizer]\nkind = 'sgd'\nlr = 1.0");
    check_run(name, &config, [ids("inputs", 23, &dims), ids("targets", 23, &dims)], dims[0], 1e-4);
}

/// The rows are long enough for two tiles of scores.
#[test]
fn a_tied_llama_with_scaled_rotation_has_the_gradients_of_transformers() {
    check_transformer("llama", [2, 301]);
}

#[test]
fn a_qwen2_with_biases_has_the_gradients_of_transformers() {
    check_transformer("qwen2", [3, 11]);
}

/// Validation runs between the steps too, and must neither disturb their state nor keep its own.
#[test]
fn the_char_rnn_matches_pytorch_with_its_state_carried_across_batches() {
    for cell in ["lstm", "gru"] {
        let folder = Folder::with_config(&format!(
            "model = {{ kind = 'char-rnn', cell = '{cell}', layers = 2, embedding = 4, hidden = 6, weights = 'weights.safetensors' }}
             data = {{ kind = 'text', train = 'text', validation = 'text', batch_size = 3, max_length = 5 }}
             optimizer = {{ kind = 'sgd', lr = 1.0 }}
             train = {{ epochs = 1, validate_every = 1 }}"
        ));
        let text = ids("text", 7, &[43]).to_vec1::<u32>().unwrap();
        folder.write("text", text.into_iter().map(|id| b'a' + id as u8).collect::<Vec<_>>());
        let (case, before) = (&CASES[cell], CASES[cell].start(folder.root()));
        let report = folder.run("config.toml --json --device cpu --mode checkpoint --budget min").json();
        let saved = folder.path(report["checkpoint"].as_str().unwrap()).join("model.safetensors");
        let losses: Vec<f64> = serde_json::from_value(report["losses"].clone()).unwrap();
        case.check(&losses, &before, &load(saved), 1e-4);
        assert!((report["validation"]["loss"].as_f64().unwrap() - case.validation).abs() < 1e-5);
    }
}
