//! Finds what a constructor holds besides the tensors that it asks its `VarBuilder` for.
//!
//! A module is built anew for every pass, and only those tensors are trained and saved. So a variable of its own
//! would never change, and a tensor that it draws would change all the time.

use candle_core::{DType, Device, Tensor};

use super::bench::{Bench, Draw, any_differ};
use super::cost::CostModel;
use super::module::Instance;
use super::probe::{CHECKED_ROWS, attempt};
use super::watching::watched;
use crate::error::require;
use crate::layers::custom::Forward;
use crate::{Bytes, Result};

/// Equal passes that show a forward not to be random, even one that only seldom drops a layer.
const EQUAL_PASSES: usize = 64;

/// The shape of a variable that the outputs depend on, and that the module was not given.
fn own_variable(bench: &Bench, inputs: &[Tensor]) -> Result<Option<Vec<usize>>> {
    let pass = bench.run(inputs, true, Vec::new())?.0;
    let is_own =
        |node: &&Tensor| node.is_variable() && pass.tensors.iter().all(|given| given.id() != node.id());
    Ok(pass.outputs.iter().flat_map(Tensor::sorted_nodes).find(is_own).map(|node| node.dims().to_vec()))
}

/// Whether each build of the module gives other outputs, though one build always gives the same.
fn draws_when_built(bench: &Bench, inputs: &[Tensor], training: bool) -> Result<bool> {
    let build = || bench.outputs(inputs, training);
    let builds = [build()?, build()?, build()?];
    for (index, outputs) in builds.iter().enumerate() {
        if !any_differ(outputs, &builds[(index + 1) % builds.len()])? {
            return Ok(false);
        }
    }
    drop(builds);
    let instance = bench.instance.clone();
    let views = instance.views(&bench.weights, &[], DType::F32)?;
    let inputs = inputs.to_vec();
    let repeats = move || {
        let built = instance.build(&views, DType::F32, &Device::Cpu)?;
        let forward = || built.forward(&mut Forward { training, saved: None }, &inputs);
        let first = forward()?;
        (0..EQUAL_PASSES).try_fold(true, |is_equal, _| Ok(is_equal && !any_differ(&first, &forward()?)?))
    };
    Ok(watched(bench.instance.name(), bench.limits, repeats)?.0)
}

/// Takes no more than `room`. A variable of the module's own does no harm unless the model `trains`.
pub(super) fn check(instance: &Instance, model: &CostModel, trains: bool, room: Bytes) -> Result<()> {
    let name = instance.name();
    let bench = Bench::new(instance, &model.family, DType::F32, room)?;
    let inputs = bench.inputs(model.family.rows.min(CHECKED_ROWS), Draw::USUAL)?;
    if trains {
        let own = attempt(|| own_variable(&bench, &inputs))?;
        require!(
            own.is_none(),
            "`{name}` uses a variable of shape {:?} that did not come from its constructor's VarBuilder, so it would \
             be neither trained nor saved; build the module from that VarBuilder, and give its first values to \
             TrainerBuilder::variables. If it is to stay as it is, detach it",
            own.unwrap_or_default()
        );
    }
    for training in [false, true].into_iter().filter(|_| model.unrepeatable) {
        require!(
            attempt(|| draws_when_built(&bench, &inputs, training).map(Some))? != Some(true),
            "the constructor of `{name}` makes another module each time, as it does if it draws random numbers, and \
             it runs again for every pass; ask its VarBuilder for the random tensor and freeze that, so that it is \
             saved too, or draw it once outside the constructor"
        );
    }
    Ok(())
}
