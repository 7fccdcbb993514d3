//! A graph's blocks as lists of steps over registers, and the wires between them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use candle_core::DType;

use super::cut::{is_free, last_reads};
use super::ir::{Form, Graph, Id, Item, Kind};
use super::passes::narrow_items;
use crate::graph::Op;

/// An input of a step.
#[derive(Clone, Copy)]
pub(super) struct Read {
    pub register: usize,
    /// Whether the value is moved out, so that the step may free it or overwrite it.
    pub is_last: bool,
}

pub(super) struct Step {
    pub kind: Kind,
    pub inputs: Vec<Read>,
    pub dims: Vec<usize>,
    pub dtype: DType,
    /// Whether it works in the block's type, and not in f32.
    pub is_narrow: bool,
    pub reads_batch: bool,
    /// Whether counting a batch's targets needs it.
    pub counts: bool,
}

/// Where a block's input comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Input(usize),
    /// The value with this number among all that the blocks write.
    Written(usize),
}

/// Steps whose values are all so many rows of `tokens`, or else the same for every token.
pub(super) struct Region {
    pub steps: Range<usize>,
    pub tokens: usize,
    /// The registers that it reads from before it, each with whether it is the last to.
    pub inputs: Vec<(usize, bool)>,
    /// Those of its own that are read after it.
    pub outputs: Vec<usize>,
    /// Whether its one output is all that the block writes, and has the first input's shape.
    pub finishes: bool,
}

/// One block. Its first registers hold what it reads, and each further one a step's result.
#[derive(Default)]
pub(super) struct Code {
    /// Each with whether it is to be in the block's type.
    pub reads: Vec<(Source, bool)>,
    pub steps: Vec<Step>,
    pub writes: Vec<usize>,
    /// In order.
    pub regions: Vec<Region>,
}

/// The items that the terms' counts depend on, and those terms.
fn counting(graph: &Graph) -> Vec<bool> {
    let mut counts = vec![false; graph.len()];
    for id in graph.live().into_iter().rev() {
        match graph[id].kind {
            Kind::Term(_, Form::Ratio(_) | Form::CrossEntropy { is_mean: true, .. }) => {
                counts[id] = true;
                counts[graph[id].inputs[1]] = true;
            }
            _ if counts[id] => graph[id].inputs.iter().for_each(|&input| counts[input] = true),
            _ => {}
        }
    }
    counts
}

/// `steps`, each after the free items that it is the first to need.
fn with_free_items(graph: &Graph, steps: &[Id]) -> Vec<Id> {
    let mut is_there = HashSet::new();
    let mut all = Vec::new();
    for &id in steps {
        for &input in graph[id].inputs.iter().filter(|&&input| is_free(graph, input)) {
            all.extend(
                [graph.under(input, Op::Reshape), input].into_iter().filter(|&free| is_there.insert(free)),
            );
        }
        all.push(id);
    }
    all
}

/// Marks each register's last read, unless the block writes it.
fn mark_last_reads(code: &mut Code) {
    let mut is_needed: HashSet<usize> = code.writes.iter().copied().collect();
    for read in code.steps.iter_mut().rev().flat_map(|step| step.inputs.iter_mut().rev()) {
        read.is_last = is_needed.insert(read.register);
    }
}

/// The code of the `blocks` of `steps`, and where each of a prediction's results is among the written values.
/// `regions` finds a block's, from the items in its registers.
pub(super) fn compile(
    graph: &Graph,
    steps: &[Id],
    blocks: &[Range<usize>],
    regions: fn(&Code, &[&Item]) -> Vec<Region>,
) -> (Vec<Code>, Vec<usize>) {
    let is_narrow = narrow_items(graph);
    let counts = counting(graph);
    let last_reads = last_reads(graph, steps);

    let mut written: HashMap<Id, usize> = HashMap::new();
    let mut results = Vec::new();
    let mut codes = Vec::new();
    for block in blocks {
        let mut code = Code::default();
        let own = with_free_items(graph, &steps[block.clone()]);
        let is_own: HashSet<Id> = own.iter().copied().collect();
        let mut registers: HashMap<Id, usize> = HashMap::new();
        for &input in own.iter().flat_map(|&id| &graph[id].inputs) {
            if !is_own.contains(&input) && !registers.contains_key(&input) {
                registers.insert(input, code.reads.len());
                let source = match graph[input].op() {
                    Some(&Op::Input(index)) => Source::Input(index),
                    _ => Source::Written(written[&input]),
                };
                code.reads.push((source, is_narrow[input]));
            }
        }
        for id in own {
            let item = &graph[id];
            let register = registers.len();
            registers.insert(id, register);
            if let Kind::Result(place) = item.kind {
                results.push((place, written.len()));
            }
            let is_read_later =
                !is_free(graph, id) && last_reads.get(&id).is_some_and(|&last| last >= block.end);
            if is_read_later || matches!(item.kind, Kind::Result(_)) {
                written.insert(id, written.len());
                code.writes.push(register);
            }
            code.steps.push(Step {
                kind: item.kind.clone(),
                inputs: item
                    .inputs
                    .iter()
                    .map(|input| Read { register: registers[input], is_last: false })
                    .collect(),
                dims: item.dims.clone(),
                dtype: item.dtype,
                is_narrow: is_narrow[id],
                reads_batch: item.reads_batch,
                counts: counts[id],
            });
        }
        mark_last_reads(&mut code);
        let mut ids = Vec::from_iter(registers);
        ids.sort_unstable_by_key(|&(_, register)| register);
        code.regions = regions(&code, &Vec::from_iter(ids.iter().map(|&(id, _)| &graph[id])));
        codes.push(code);
    }
    results.sort_unstable();
    (codes, results.into_iter().map(|(_, wire)| wire).collect())
}
