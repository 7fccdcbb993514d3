//! A loss as a sum of terms, each of which the engine can take as an effect, a micro-batch at a time.

use std::collections::BTreeMap;

use candle_core::DType;

use super::ir::{Form, Graph, Id, Kind};
use crate::graph::Op;
use crate::ops::map::Function;
use crate::ops::reduce::Reduction;
use crate::tape::CountGuard;

impl Graph {
    /// The values whose elements add up to those of `id`, each with its factor. `None` if it is no such sum.
    fn summands(&self, id: Id) -> Option<Vec<(Id, f64)>> {
        let item = &self[id];
        let all = |factor: f64| Some(item.inputs.iter().map(|&input| (input, factor)).collect());
        match item.op()? {
            _ if item.inputs.iter().any(|&input| !self[input].dtype.is_float()) => None,
            Op::Reshape
            | Op::Permute(_)
            | Op::Cat(_)
            | Op::Reduce(Reduction::Sum, _)
            | Op::Map(Function::Identity) => all(1.0),
            Op::Broadcast => all(item.len() as f64 / self[item.inputs[0]].len() as f64),
            // Larger ones are fused with the work before them. A size of 1 may be that of a batch's rows.
            Op::Map(Function::Add) if item.rank() == 0 => all(1.0),
            Op::Map(Function::Sub) if item.rank() == 0 => {
                Some(vec![(item.inputs[0], 1.0), (item.inputs[1], -1.0)])
            }
            _ => self.multiple(id).map(|summand| vec![summand]),
        }
    }

    /// The one value that `id` is a multiple of the sum of, and the factor.
    fn summed(&self, mut id: Id) -> (Id, f64) {
        let mut product = 1.0;
        while let Some([(inner, factor)]) = self.summands(id).as_deref() {
            id = *inner;
            product *= factor;
        }
        (id, product)
    }

    /// The term that the sum of `id` is, with its inputs and a factor.
    fn term(&self, id: Id) -> (Form, Vec<Id>, f64) {
        if let Some(inputs) = self.of::<2>(id, Op::CrossEntropy) {
            return (Form::CrossEntropy { is_mean: true, linear: None }, inputs.into(), 1.0);
        }
        let last = self[id].rank().saturating_sub(1);
        if let Some([scores, targets]) = self.of(id, Op::Gather(last)).filter(|_| self[id].dims[last] == 1)
            && let Some([logits]) = self.of(scores, Op::Softmax { log: true })
        {
            return (Form::CrossEntropy { is_mean: false, linear: None }, vec![logits, targets], -1.0);
        }
        // A mean over the elements that a mask picks.
        if let Some([sum, count]) = self.mapped(id, Function::Div).filter(|_| self[id].rank() == 0)
            && let (count, least) = self.with_number(count, Function::Max)
            && let (count, offset) = self.with_number(count, Function::Add)
            && let [(terms, above), (weights, below)] = [sum, count].map(|part| self.summed(part))
            && self[terms].reads_batch
            && self[weights].reads_batch
            && !self[weights].is_tracked
            && below > 0.0
        {
            let guard =
                CountGuard { offset: offset.unwrap_or(0.0) / below, least: least.map(|least| least / below) };
            return (Form::Ratio(guard), vec![terms, weights], above / below);
        }
        (Form::Sum, vec![id], 1.0)
    }

    /// The value that `id` is this `function` of, with a number. If it is no such thing, `id` itself.
    fn with_number(&self, id: Id, function: Function) -> (Id, Option<f64>) {
        let parts =
            self.mapped(id, function).and_then(|[x, number]| Some((x, Some(self.fill_value(number)?))));
        parts.unwrap_or((id, None))
    }

    /// Adds a root for each term of `loss`, and gives their coefficients.
    pub(super) fn add_terms(&mut self, loss: Id) -> Vec<f64> {
        let mut waiting = BTreeMap::from([(loss, 1.0)]);
        let mut coefficients = Vec::new();
        while let Some((id, coefficient)) = waiting.pop_last() {
            if let Some(summands) = self.summands(id) {
                for (summand, factor) in summands {
                    *waiting.entry(summand).or_default() += coefficient * factor;
                }
            } else if self.fill_value(id) != Some(0.0) {
                let (form, inputs, factor) = self.term(id);
                self.push(Kind::Term(coefficients.len(), form), &inputs, &[], DType::F32);
                coefficients.push(coefficient * factor);
            }
        }
        coefficients
    }
}
