//! The layers of transformers and U-Nets against PyTorch, whose figures `layers.py` recorded.

use super::*;

fn floats(name: &str, dims: &[usize], factor: f64) -> Tensor {
    tensor(name, dims, |x| (x * factor) as f32)
}

#[test]
fn patch_embedding_layer_norm_and_gelu_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let patches = Conv2d::with_bias(&mut p, "patches", 3, 10, 4)?.stride(4).padding(0);
    let token = Learned::new(&mut p, "free.token", &[1, 1, 10])?;
    let positions = Learned::new(&mut p, "free.positions", &[9, 10])?;
    let norm = LayerNorm::new(&mut p, "norm", 10, 1e-3)?;
    let up = Linear::new(&mut p, "up", 10, 12)?;
    let down = Linear::new(&mut p, "down", 12, 10)?;
    let head = Linear::new(&mut p, "head", 10, 4)?;
    let block = Block::new("all", ["pixels", "labels"], [], move |cx, [pixels, labels]| {
        let x = cx.pixels(pixels, [0.5, 0.25, 0.75], [0.5; 3])?;
        let x = patches.forward(cx, x).and_then(|x| cx.reshape(x, &[3, 6, 10]))?;
        let token = token.forward(cx).and_then(|token| cx.broadcast(token, &[3, 1, 10]))?;
        let x = cx.concat_along(vec![token, x], 1)?;
        let positions = positions.forward(cx).and_then(|table| cx.narrow(table, 0..7))?;
        let x = cx.broadcast_add(x, positions)?;
        let branch = norm.forward(cx, x.clone()).and_then(|x| up.forward(cx, x))?;
        let branch = cx.gelu(branch).and_then(|x| down.forward(cx, x))?;
        let x = cx.add(x, branch)?;
        let first = cx.select(x.clone(), 1, 0)?;
        let fifth = cx.select(x, 1, 4)?;
        let both = cx.add(first, fifth)?;
        head.cross_entropy(cx, both, labels, None).map(|()| [])
    });
    let batch = Batch::new([ids("pixels", 256, &[3, 8, 12, 3]).to_dtype(DType::U8)?, ids("labels", 4, &[3])]);
    check_gradients("encoder", Model::new(p, ["pixels", "labels"], [block])?, batch)
}

#[test]
fn activation_broadcast_and_permutation_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let first = Linear::new(&mut p, "first", 5, 6)?;
    let gains = Learned::new(&mut p, "free.gains", &[3, 1, 6])?;
    let shifts = Learned::new(&mut p, "free.shifts", &[2, 1, 4, 1])?;
    let block = Block::new("all", ["labels", "x"], [], move |cx, [labels, x]| {
        let x = first.forward(cx, x)?;
        let gains = gains.forward(cx)?;
        let left = cx.gelu_tanh(x.clone()).and_then(|x| cx.multiply(x, gains))?;
        let gate = cx.sigmoid(x.clone())?;
        let right = cx.silu(x).and_then(|x| cx.multiply(x, gate))?;
        let shifts = shifts.forward(cx)?;
        let x = cx.add(left, right).and_then(|x| cx.broadcast_add(x, shifts))?;
        let x = cx.permute(x, &[2, 0, 3, 1])?;
        let middle = cx.narrow_along(x.clone(), 2, 1..4)?;
        let factors = cx.narrow_along(x.clone(), 1, 0..1)?;
        let product = cx.multiply(x, factors)?;
        let logits = cx.concat_along(vec![middle, product], 2).and_then(|x| cx.reshape(x, &[72, 3]))?;
        cx.cross_entropy(logits, labels, None).map(|()| [])
    });
    let batch = Batch::new([ids("labels", 3, &[72]), floats("x", &[2, 3, 4, 5], 3.0)]);
    check_gradients("elementwise", Model::new(p, ["labels", "x"], [block])?, batch)
}

#[test]
fn group_norm_upsampling_and_squared_error_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let first = Conv2d::with_bias(&mut p, "first", 3, 6, 3)?;
    let norm = GroupNorm::new(&mut p, "norm", 2, 6, 1e-3)?;
    let down = Conv2d::with_bias(&mut p, "down", 6, 2, 3)?.stride(2);
    let last = Conv2d::with_bias(&mut p, "last", 8, 1, 1)?;
    let block = Block::new("all", ["x", "y"], [], move |cx, [x, targets]| {
        let top = first.forward(cx, x).and_then(|x| norm.forward(cx, x)).and_then(|x| cx.silu(x))?;
        let low = down.forward(cx, top.clone())?;
        let smooth = cx.upsample_bilinear(low.clone(), 2)?;
        let y = cx.concat_last(vec![smooth, top]).and_then(|x| last.forward(cx, x))?;
        cx.squared_error(y, targets)?;
        let blocks = cx.upsample_nearest(low.clone(), 3)?;
        let blend = cx.upsample_bilinear(low, 3)?;
        cx.squared_error(blocks, blend).map(|()| [])
    });
    let batch = Batch::new([floats("x", &[2, 6, 4, 3], 1.0), floats("y", &[2, 6, 4, 1], 1.0)]);
    check_gradients("unet", Model::new(p, ["x", "y"], [block])?, batch.with_count(48))
}

#[test]
fn absolute_error_and_binary_cross_entropy_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let first = Linear::new(&mut p, "first", 5, 3)?;
    let second = Linear::new(&mut p, "second", 5, 3)?;
    let block = Block::new("all", ["x", "y", "labels"], [], move |cx, [x, y, labels]| {
        let first = first.forward(cx, x.clone())?;
        let second = second.forward(cx, x)?;
        cx.absolute_error(first.clone(), y)?;
        cx.absolute_error(first.clone(), second.clone())?;
        cx.binary_cross_entropy(first.clone(), labels)?;
        let soft = cx.sigmoid(second)?;
        cx.binary_cross_entropy(first, soft).map(|()| [])
    });
    let labels = ids("labels", 2, &[7, 3]).to_dtype(DType::F32)?;
    let batch = Batch::new([floats("x", &[7, 5], 4.0), floats("y", &[7, 3], 1.0), labels]);
    check_gradients("distances", Model::new(p, ["x", "y", "labels"], [block])?, batch.with_count(21))
}

#[test]
fn label_smoothing_and_class_weight_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let head = Linear::new(&mut p, "head", 5, 4)?;
    let weighted = CrossEntropy::new().class_weights(&[0.5, 2.0, 0.0, 1.25]);
    let smoothed = CrossEntropy::new().label_smoothing(0.1);
    let both = weighted.clone().label_smoothing(0.2).ignore(1);
    let block = Block::new("all", ["x", "labels"], [], move |cx, [x, labels]| {
        let logits = head.forward(cx, x.clone())?;
        weighted.of_logits(cx, logits.clone(), labels.clone())?;
        smoothed.of_logits(cx, logits, labels.clone())?;
        both.of_linear(cx, &head, x, labels).map(|()| [])
    });
    let batch = Batch::new([floats("x", &[9, 5], 3.0), ids("labels", 4, &[9])]);
    check_gradients("weighted", Model::new(p, ["x", "labels"], [block])?, batch.with_count(9))
}

/// Four query heads of `steps` positions, and two key heads of as many positions as the mask has.
fn check_attention(name: &str, attention: Attention, steps: usize, mask: Tensor) -> Result<()> {
    let mut p = Parameters::new();
    let queries = Linear::new(&mut p, "queries", 5, 12)?;
    let keys = Linear::without_bias(&mut p, "key", 5, 6)?;
    let values = Linear::new(&mut p, "value", 5, 6)?;
    let inputs = ["x", "memory", "mask", "labels"];
    let block = Block::new("all", inputs, [], move |cx, [x, memory, mask, labels]| {
        let queries = queries.forward(cx, x)?;
        let keys = keys.forward(cx, memory.clone())?;
        let values = values.forward(cx, memory)?;
        let logits = attention.forward(cx, queries, keys, values, Some(mask))?;
        cx.cross_entropy(logits, labels, None).map(|()| [])
    });
    let x = floats("x", &[3, steps, 5], 2.0);
    let batch = Batch::new([x, floats("memory", &[3, 29, 5], 2.0), mask, ids("labels", 12, &[3, steps])]);
    check_gradients(name, Model::new(p, inputs, [block])?, batch.with_count(3 * steps))
}

#[test]
fn attention_gradients_match_pytorch_with_padding_dropout_windows_and_packing() -> Result<()> {
    let plain = Attention::new(3);
    let mask = || ragged("mask", 3, 29);
    check_attention("padded attention", plain.dropout(0.25), 29, mask())?;
    check_attention("cross attention", plain.scale(0.3), 40, mask())?;
    check_attention("local attention", plain.window(4), 29, mask())?;
    check_attention("sliding attention", plain.causal().window(12), 25, mask())?;
    let segments = Tensor::from_iter((0..29u32).map(|position| position / 8 + 1), &Device::Cpu)?;
    let segments = mask().ne(0u32)?.to_dtype(DType::U32)?.broadcast_mul(&segments)?;
    check_attention("packed attention", plain.causal().packed(), 29, segments)
}
