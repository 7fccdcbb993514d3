//! Dense, convolutional and recurrent networks, whose figures `expected.py` and `language.py` recorded.

use super::*;

#[test]
fn embedding_linear_activation_and_loss_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let (table, tied) =
        (Embedding::new(&mut p, "table", 7, 6, Some(0))?, Linear::without_bias(&mut p, "table", 6, 7)?);
    let (first, second) = (Linear::new(&mut p, "first", 6, 6)?, Linear::new(&mut p, "second", 6, 6)?);
    let block = Block::new("all", ["ids", "targets"], [], move |cx, [ids, targets]| {
        let x = table.forward(cx, ids)?;
        let a = first.forward(cx, x.clone()).and_then(|x| cx.tanh(x))?;
        let b = second.forward(cx, x).and_then(|x| cx.relu(x))?;
        let hidden = cx.add(a, b).and_then(|x| cx.reshape(x, &[20, 6]))?;
        let logits = tied.forward(cx, hidden)?;
        cx.cross_entropy(logits, targets, Some(0)).map(|()| [])
    });
    let targets = ids("targets", 7, &[20]);
    let count = targets.to_vec1::<u32>()?.iter().filter(|&&id| id != 0).count();
    let batch = Batch::new([ids("ids", 7, &[4, 5]), targets]).with_count(count);
    check_gradients("dense", Model::new(p, ["ids", "targets"], [block])?, batch)
}

#[test]
fn convolution_batch_norm_and_pooling_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let mut unit = |i: usize, inputs, outputs, size, stride| {
        let conv = Conv2d::new(&mut p, &format!("c{i}"), inputs, outputs, size).unwrap().stride(stride);
        (conv, BatchNorm::new(&mut p, &format!("n{i}"), outputs).unwrap())
    };
    let units = [unit(0, 3, 5, 7, 2), unit(1, 5, 6, 3, 2), unit(2, 6, 7, 3, 1), unit(3, 5, 7, 1, 2)];
    let stem = ImageStem::new(units[0].0, units[0].1).normalized([0.5, 0.25, 0.75], [0.5, 0.25, 1.0]);
    let head = Linear::new(&mut p, "head", 7, 4)?;
    let block = Block::new("all", ["pixels", "labels"], [], move |cx, [pixels, labels]| {
        let x = stem.forward(cx, pixels)?;
        let branch = units[1].0.forward(cx, x.clone()).and_then(|x| units[1].1.forward_relu(cx, x))?;
        let branch = units[2].0.forward(cx, branch)?;
        let shortcut = units[3].0.forward(cx, x).and_then(|x| units[3].1.forward(cx, x))?;
        let x = units[2].1.forward_add_relu(cx, branch, shortcut)?;
        let x = cx.max_pool(x, 2, 1, 0).and_then(|x| cx.mean_pool(x))?;
        head.cross_entropy(cx, x, labels, None).map(|()| [])
    });
    let batch =
        Batch::new([ids("pixels", 256, &[3, 29, 38, 3]).to_dtype(DType::U8)?, ids("labels", 4, &[3])]);
    check_gradients("image", Model::new(p, ["pixels", "labels"], [block])?, batch)
}

#[test]
fn gru_attention_and_shape_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let (table, cell) = (Embedding::new(&mut p, "table", 23, 4, None)?, GruCell::new(&mut p, "cell", 4, 6)?);
    let (attention, head) =
        (AdditiveAttention::new(&mut p, "score", 6)?, Linear::new(&mut p, "head", 12, 3)?);
    let block = Block::new("all", ["labels", "source"], [], move |cx, [labels, source]| {
        let inputs = table.forward(cx, source.clone()).and_then(|x| cell.project(cx, x))?;
        let (mut state, mut states) = (cx.zeros(&[4, 6])?, Vec::new());
        for (input, mask) in cx.unstack(inputs)?.into_iter().zip(cx.unstack(source.clone())?) {
            state = cell.step(cx, input, state, Some(mask))?;
            states.push(state.clone());
        }
        let memory = cx.stack(states)?;
        let context = attention.forward(cx, state.clone(), memory.clone(), memory.clone(), source)?;
        let middle = cx.narrow(memory, 1..3).and_then(|x| cx.unstack(x))?;
        let rows = vec![cx.concat_last(vec![context, state])?, cx.concat_last(middle)?];
        let rows = cx.concat(rows)?;
        head.cross_entropy(cx, rows, labels, None).map(|()| [])
    });
    let batch = Batch::new([ids("labels", 3, &[8]), ragged("source", 4, 5).t()?]);
    check_gradients("recurrent", Model::new(p, ["labels", "source"], [block])?, batch)
}

#[test]
fn masked_lstm_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let (table, cell) = (Embedding::new(&mut p, "table", 23, 4, None)?, LstmCell::new(&mut p, "cell", 4, 6)?);
    let head = Linear::new(&mut p, "head", 12, 3)?;
    let block = Block::new("all", ["labels", "source"], [], move |cx, [labels, source]| {
        let inputs = table.forward(cx, source.clone()).and_then(|x| cell.project(cx, x))?;
        let mut state = [cx.zeros(&[4, 6])?, cx.zeros(&[4, 6])?];
        for (input, mask) in cx.unstack(inputs)?.into_iter().zip(cx.unstack(source)?) {
            state = cell.step(cx, input, state, Some(mask))?;
        }
        let both = cx.concat_last(state.into())?;
        head.cross_entropy(cx, both, labels, None).map(|()| [])
    });
    let batch = Batch::new([ids("labels", 3, &[4]), ragged("source", 4, 5).t()?]);
    check_gradients("masked lstm", Model::new(p, ["labels", "source"], [block])?, batch)
}
