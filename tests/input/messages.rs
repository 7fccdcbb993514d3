//! What a message says is true, and no file's name can pass for a line of it.

use super::translator;

#[test]
fn predict_refuses_a_kind_that_takes_other_examples_than_the_checkpoint() {
    let folder = translator();
    folder.feed("config.toml").expect(0, &[]);
    let refusal = folder.feed("predict run a --set model.kind=char-rnn --set data.kind=text");
    refusal.expect(2, &["saved by another kind of model than char-rnn"]);
}
