//! A user's module as one step of the tape. While sizing, its measured cost stands in for it.

use std::cell::RefCell;
use std::rc::Rc;

use candle_core::{DType, Tensor};

use super::cost::{CostModel, ModuleCost};
use super::findings::Findings;
use super::module::Instance;
use super::pass::{Arguments, ModulePass};
use super::record::Record;
use super::signature::{Family, Input, Signature};
use super::split;
use crate::memory::watch::{Limits, Usage};
use crate::nn::Masks;
use crate::ops::Array;
use crate::params::{Role, Staged};
use crate::tape::{Backward, Constraint, Cut, ModuleCall, Position, Probing, Session, SlotId, Use};
use crate::{Allocator, Bytes, Context, Result, Value};

/// Left under the budget for what the allocator does not see: the module's stack, and code that is paged in.
const UNSEEN: Bytes = Bytes::mib(1);

/// Stops a real pass at the budget.
fn limits(session: &Session) -> Limits {
    let gauge = session.backend.kernels().gauge();
    let ceiling = |budget: Bytes| budget - (gauge.held() - Allocator::allocated()) - UNSEEN;
    Limits { ceiling: session.budget.filter(|_| gauge.is_host()).map(ceiling), keeps_curve: false }
}

/// One call of a module.
pub(super) struct Invocation {
    instance: Instance,
    findings: Rc<RefCell<Findings>>,
    signature: Signature,
}

impl Invocation {
    pub(super) fn new(
        instance: Instance,
        findings: &Rc<RefCell<Findings>>,
        inputs: &[Value],
        dtype: DType,
    ) -> Self {
        let input =
            |x: &Value| Input { dims: x.dims().to_vec(), dtype: x.dtype(), has_gradient: x.slot.is_some() };
        let signature = Signature {
            inputs: inputs.iter().map(input).collect(),
            dtype,
            binding: instance.binding.clone(),
            trained: instance.tensors().map(|(_, declared)| declared.role == Role::Trained).collect(),
        };
        Self { instance, findings: findings.clone(), signature }
    }

    /// Notes what a real pass took, in the phase at this place among the [`Peaks`](super::findings::Peaks).
    fn observe(&self, session: &Session, cost: &ModuleCost, phase: usize, usage: &Usage) {
        let peak = (usage.total.peak - usage.packing.now).max(0) as u64;
        let expected = [cost.running, cost.recording, cost.backward][phase];
        if peak > expected && session.backend.kernels().gauge().is_host() {
            self.findings.borrow_mut().note_surprise(&self.signature, phase, peak);
        }
    }

    /// In the binding's order. Those that are offloaded are copies, which must be held while Candle holds them.
    fn weights(&self, session: &Session) -> Result<Vec<Array>> {
        self.instance.tensors().map(|(parameter, _)| session.store.whole(parameter)).collect()
    }

    fn run(
        &self,
        cx: &mut Context,
        weights: &[Array],
        inputs: &[Value],
        cost: &ModuleCost,
        records: bool,
    ) -> Result<ModulePass> {
        let Position { first_row, rows, .. } = cx.session.position.get();
        let arguments = Arguments {
            weights: flat(weights)?,
            inputs: inputs.iter().map(|x| x.array.tensor()).collect::<Result<_>>()?,
            dtype: self.signature.dtype,
            training: cx.is_training(),
            tracked: if records { self.signature.gradients() } else { Vec::new() },
            masks: Masks::new(cx.next_module_key(), first_row..first_row + rows),
        };
        let (pass, usage) = ModulePass::run(&self.instance, arguments, limits(cx.session))?;
        self.observe(cx.session, cost, usize::from(records), &usage);
        Ok(pass)
    }

    /// This call, for the planner to decide whether the batch may be cut.
    fn describe(&self, model: Rc<CostModel>, inputs: &[Value], outputs: &[Value]) -> Use {
        let instance = self.instance.clone();
        let signature = self.signature.clone();
        let findings = self.findings.clone();
        let splits = move |cut: &Cut| {
            let Some(family) = Family::between(&signature, cut.rows, &cut.input_dims, cut.piece_rows) else {
                return Ok(None);
            };
            let verdicts = &mut findings.borrow_mut().splits;
            split::check(&instance, &model, &family, cut.probing, cut.backend, verdicts)
        };
        let arrays = |values: &[Value]| values.iter().map(|value| value.array.clone()).collect();
        Use::Module(ModuleCall { inputs: arrays(inputs), outputs: arrays(outputs), splits: Box::new(splits) })
    }

    fn stage_buffers(&self, cx: &Context, pass: Option<&ModulePass>) -> Result<()> {
        for (place, buffer) in self.instance.with_role(Role::Buffer) {
            let batch = match pass {
                Some(pass) => cx.backend.adopt(&pass.tensors[place].to_dtype(DType::F32)?)?,
                None => cx.backend.empty_like(cx.session.store.array(buffer))?,
            };
            cx.stage(Staged::Blend { buffer, batch, keep: 0.0, gain: 1.0 });
        }
        Ok(())
    }

    pub(super) fn apply(self, cx: &mut Context, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let backend = cx.backend;
        let investigate = |probing: &Probing| {
            let checks = probing.checks_for(cx.block);
            self.findings.borrow_mut().investigate(&self.instance, &self.signature, probing, checks, backend)
        };
        let model = cx.session.sizing.probing.as_ref().map(investigate).transpose()?;
        let cost = self.findings.borrow().cost(&self.signature);
        if cost.unrepeatable {
            cx.constrain(Constraint::Unrepeatable);
            cx.constrain(Constraint::WholeBatch);
        }
        let tracked = self.signature.gradients().contains(&true);
        let records = cx.records(tracked);
        cx.constrain(Constraint::KeptOnDevice);

        let weights = self.weights(cx.session)?;
        drop(backend.lease(if records { cost.recording } else { cost.running })?);
        backend.add_nanoseconds(cost.nanoseconds);
        let pass =
            (!backend.is_sizing()).then(|| self.run(cx, &weights, &inputs, &cost, records)).transpose()?;
        let arrays: Vec<Array> = match &pass {
            Some(pass) => pass.outputs.iter().map(|y| backend.adopt(y)).collect::<Result<_>>()?,
            None => {
                cost.outputs.iter().map(|(dims, dtype)| backend.empty(dims, *dtype)).collect::<Result<_>>()?
            }
        };
        let held = backend.count(if records { cost.graph } else { cost.views });
        self.stage_buffers(cx, pass.as_ref())?;

        let record = pass.map(|pass| pass.record);
        let held_edges = record.as_ref().map_or_else(|| cost.holds.clone(), Record::holds);
        let holds = |edge: usize| held_edges.as_ref().is_none_or(|held| held.get(edge) != Some(&false));

        let mut outputs = Vec::new();
        for array in &arrays {
            // An output may be a view of an input, or of a larger tensor. A graph holds and counts that; else copy it.
            let is_float = array.dtype().is_float();
            let is_held = records && holds(inputs.len() + outputs.len());
            let array =
                if is_held || !is_float { array.clone() } else { backend.copy(array, array.dtype())? };
            outputs.push(cx.output(array, tracked && is_float));
        }
        if let Some(model) = model {
            cx.session.note_use(|| self.describe(model, &inputs, &outputs));
        }
        if records {
            // An operation with a backward of its own is given its weights again then.
            let weights = (!self.instance.module.has_backward).then_some(weights);
            let slots = |values: &[Value]| values.iter().map(|value| value.slot).collect();
            let node =
                ModuleBackward { call: self, record, cost, inputs: slots(&inputs), outputs: slots(&outputs) };
            // Nothing may overwrite the inputs and outputs that the record holds before the backward.
            let edges = inputs.iter().map(|x| x.array.clone()).chain(arrays).enumerate();
            let edges: Vec<Array> = edges.filter(|(edge, _)| holds(*edge)).map(|(_, array)| array).collect();
            cx.record(move |b| node.backward(b, (held, edges, weights)));
        }
        Ok(outputs)
    }
}

fn flat(weights: &[Array]) -> Result<Vec<Tensor>> {
    weights.iter().map(Array::flat).collect()
}

struct ModuleBackward {
    call: Invocation,
    /// `None` while sizing.
    record: Option<Record>,
    cost: ModuleCost,
    inputs: Vec<Option<SlotId>>,
    outputs: Vec<Option<SlotId>>,
}

impl ModuleBackward {
    /// The gradients of the weights and then of the inputs, without the record.
    fn gradients(
        &mut self,
        session: &Session,
        weights: &[Array],
        seeds: &[Option<Array>],
    ) -> Result<Vec<Option<Array>>> {
        let backend = session.backend;
        let Invocation { instance, signature, .. } = &self.call;
        let Some(record) = self.record.take() else {
            let weights = instance.tensors().map(|(_, declared)| (&declared.dims, DType::F32));
            let leaves = weights.chain(signature.inputs.iter().map(|x| (&x.dims, x.dtype)));
            let like = |((dims, dtype), tracked): ((&Vec<usize>, _), bool)| {
                tracked.then(|| backend.empty(dims, dtype)).transpose()
            };
            return leaves.zip(signature.gradients()).map(like).collect();
        };
        let seeds = seeds.iter().map(|seed| seed.as_ref().map(Array::tensor).transpose());
        let seeds = seeds.collect::<Result<Vec<_>>>()?;
        let (gradients, usage) = record.backward(instance, flat(weights)?, &seeds, limits(session))?;
        self.call.observe(session, &self.cost, 2, &usage);
        gradients.iter().map(|term| term.as_ref().map(|term| backend.adopt(term)).transpose()).collect()
    }

    fn backward(mut self, b: &mut Backward, graph: impl Sized) -> Result<()> {
        let backend = b.backend;
        let seeds = self.outputs.iter().map(|&slot| b.take(slot)).collect::<Result<Vec<Option<Array>>>>()?;
        if seeds.iter().all(Option::is_none) {
            return Ok(());
        }
        let has_backward = self.call.instance.module.has_backward;
        let weights = if has_backward { self.call.weights(b.session)? } else { Vec::new() };
        drop(backend.lease(self.cost.backward)?);
        backend.add_nanoseconds(2 * self.cost.nanoseconds);
        let mut terms = self.gradients(b.session, &weights, &seeds)?.into_iter();
        // The graph goes before our own gradients are allocated.
        drop((graph, seeds, weights));

        for ((parameter, _), term) in self.call.instance.tensors().zip(&mut terms) {
            if let Some(term) = term
                && let Some(sum) = b.session.store.gradient(parameter)?
            {
                backend.add_into(&sum, &term.reshape(sum.dims())?)?;
            }
        }
        for (&slot, term) in self.inputs.iter().zip(terms) {
            if let Some(term) = term {
                b.add(slot, backend.copy(&term, term.dtype())?)?;
            }
        }
        Ok(())
    }
}
