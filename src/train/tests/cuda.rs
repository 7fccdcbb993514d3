//! What only a GPU does with a step, on the emulator.

use super::*;

fn llama(layers: usize) -> Subject {
    let sizes =
        Llama { hidden: 16, intermediate: 12, layers, biases: Default::default(), ..language::llama() };
    subject(sizes.model().unwrap(), vec![language::batch([2, 8])])
}

#[test]
fn a_cuda_backward_makes_few_calls_for_each_layer() {
    for (lora, most) in [(None, 52), (Some(Lora::new()), 71)] {
        let [shallow, deep] = [2, 3].map(|layers| {
            let (mut builder, batches) = llama(layers);
            if let Some(lora) = lora.clone() {
                builder = builder.lora(lora);
            }
            let mut trainer = builder.mode(Mode::Amp).build_on(Backend::emulated_cuda()).unwrap();
            trainer.take_served();
            trainer.backward(&batches[0]).unwrap();
            trainer.take_served().map(|served| served.kernels + served.cublas).unwrap()
        });
        assert!(deep - shallow <= most, "{} calls with {lora:?}", deep - shallow);
    }
}

#[test]
fn fused_cuda_adapters_train_as_the_cpus_separate_products_do() {
    let (builder, batches) = llama(2);
    let builder =
        builder.mode(Mode::Baseline).optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(0.1));
    let variants = [
        builder.clone().lora(Lora::new()),
        builder.clone().lora(Lora::new().rank(11).dropout(0.2)),
        builder.lora(Lora::new()).freeze("model.layers.0.mlp.up_proj.lora_A").freeze("model.layers.1.mlp"),
    ];
    for builder in variants {
        let [expected, got] = [cpu(), Backend::emulated_cuda()].map(|backend| {
            let mut trainer = builder.clone().build_on(backend).unwrap();
            let mut figures = losses(&mut trainer, &batches, 3);
            assert!(figures[2] < figures[0], "{figures:?}");
            figures.extend(state(&trainer).concat().into_iter().map(|bits| f64::from(f32::from_bits(bits))));
            figures
        });
        assert!(are_near(&expected, &got, 1e-5));
    }
}

/// The state after an update from two batches, with the allocations of these `turns` refused.
/// `None` if there are not so many.
fn state_despite(
    builder: &TrainerBuilder,
    batch: &Batch,
    turns: std::ops::Range<i64>,
) -> Option<Vec<Vec<u32>>> {
    let mut trainer = builder.clone().build_on(Backend::emulated_cuda()).unwrap();
    trainer.backend().refuse(turns);
    trainer.backward(batch).unwrap();
    trainer.step(batch).unwrap();
    trainer.backend().has_refused().then(|| state(&trainer))
}

#[test]
fn a_cuda_allocation_that_is_refused_in_any_phase_loses_no_work() {
    let mut p = Parameters::new();
    let linear = Linear::new(&mut p, "linear", 64, 64).unwrap();
    let block = Block::new("all", ["x"], [], move |cx, [x]| {
        linear.forward(cx, x).and_then(|y| cx.add_loss(y)).map(|()| [])
    });
    let (builder, batches) =
        subject(Model::new(p, ["x"], [block]).unwrap(), vec![Batch::new([normal(&[2, 64])])]);
    // With quantised state, the update allocates too.
    let optimizer = builder.settings.optimizer.state(OptimizerState::Int8);
    let builder = builder.optimizer(optimizer).mode(Mode::Baseline).accumulate(true);
    let expected = state_despite(&builder, &batches[0], 0..0).unwrap();
    let outcomes: Vec<_> =
        (0..).map_while(|first| state_despite(&builder, &batches[0], first..first + 3)).collect();
    assert!(outcomes.len() > 10 && outcomes.iter().all(|state| *state == expected));
}

/// The change is a small part of a bf16's last place, so it shows only in a mean over many outputs.
#[test]
fn an_adapters_small_change_survives_16_bits_on_every_path() {
    let paths = [(4, 0.0, false), (4, 0.1, false), (20, 0.0, false), (20, 0.1, false), (4, 0.0, true)];
    for (rank, dropout, is_head) in paths {
        let mut parameters = Parameters::new();
        let linear = Linear::new(&mut parameters, "layer", 32, 16).unwrap();
        let block = Block::new("all", ["x", "labels"], [], move |cx, [x, labels]| match is_head {
            true => linear.cross_entropy(cx, x, labels, None).map(|()| []),
            false => linear.forward(cx, x).and_then(|y| cx.add_mean_loss(y)).map(|()| []),
        });
        let model = Model::new(parameters, ["x", "labels"], vec![block]).unwrap();
        let batch = [Batch::new([(normal(&[4096, 32]) + 1.0).unwrap(), tensor(1, 0..1, &[4096])])];
        let builder = Trainer::builder(model, batch[0].clone())
            .lora(Lora::new().rank(rank).alpha(4.0).dropout(dropout).target("layer"))
            .optimizer(Optimizer::new(OptimizerKind::Adam).learning_rate(1e-4));
        let fall = |mode, backend| {
            let losses = losses(&mut builder.clone().mode(mode).build_on(backend).unwrap(), &batch, 2);
            losses[0] - losses[1]
        };
        let expected = fall(Mode::Baseline, cpu());
        let got = [cpu(), Backend::emulated_cuda()].map(|backend| fall(Mode::Amp, backend));
        let case = format!("rank {rank}, dropout {dropout}, head {is_head}: {got:?} for {expected}");
        assert!((1e-4..1e-3).contains(&expected) && are_near_in_ratio(&got, &[expected; 2], 0.2), "{case}");
    }
}
