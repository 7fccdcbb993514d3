//! Puts a graph's items in order, and cuts them into blocks where few values are live.

use std::collections::HashMap;
use std::ops::Range;

use super::ir::{Graph, Id, Kind};
use crate::graph::Op;
use crate::params::Parameter;

/// A block with more products than this is cut again, even where many values are live.
const MOST_PRODUCTS: usize = 6;

/// What a product, a lookup or a `Foreign` call is known by in every graph of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    Weight(Parameter),
    Island(usize),
}

/// An owner's use after so many earlier ones. A block starts shortly before one.
pub(super) type Anchor = (Owner, usize);

/// Whether each block that needs `id` can have it anew at no cost.
pub(super) fn is_free(graph: &Graph, id: Id) -> bool {
    let leaf = &graph[graph.under(id, Op::Reshape)];
    matches!(leaf.kind, Kind::Constant(_) | Kind::Op(Op::Parameter(_) | Op::Fill(_)))
}

/// The items that are neither free nor inputs. What does not read the batch waits until it is needed.
fn ordered(graph: &Graph) -> Vec<Id> {
    let is_step = |id: Id| !is_free(graph, id) && !matches!(graph[id].op(), Some(Op::Input(_)));
    let mut is_placed = vec![false; graph.len()];
    let mut steps = Vec::new();
    for id in graph.live().into_iter().filter(|&id| graph[id].reads_batch || graph[id].kind.is_root()) {
        let mut waiting = Vec::from_iter(is_step(id).then_some(id));
        while let Some(&top) = waiting.last() {
            match graph[top].inputs.iter().find(|&&input| is_step(input) && !is_placed[input]) {
                Some(&input) => waiting.push(input),
                None => {
                    is_placed[top] = true;
                    steps.extend(waiting.pop());
                }
            }
        }
    }
    steps
}

/// A graph's steps, and where a block could start among them.
pub(super) struct Sequence {
    pub steps: Vec<Id>,
    /// Each step that has owners.
    products: Vec<Product>,
}

struct Product {
    anchors: Vec<Anchor>,
    is_lookup: bool,
    /// The best start for a block whose first product this is, and how many activations are live there.
    start: usize,
    live: i64,
}

/// The place among `steps` at which each item is last read.
pub(super) fn last_reads(graph: &Graph, steps: &[Id]) -> HashMap<Id, usize> {
    let reads = |(place, &id): (usize, &Id)| graph[id].inputs.iter().map(move |&input| (input, place));
    steps.iter().enumerate().flat_map(reads).collect()
}

/// Before each step: the activations that are live, and the elements of all that is.
fn crossing(graph: &Graph, steps: &[Id]) -> Vec<[i64; 2]> {
    let last_reads = last_reads(graph, steps);
    let mut changes = vec![[0; 2]; steps.len() + 1];
    for (place, &id) in steps.iter().enumerate() {
        let item = &graph[id];
        // Nothing may come between a call and its outputs.
        let is_call = matches!(item.op(), Some(Op::Foreign(_)));
        let count = if is_call { steps.len() as i64 } else { i64::from(item.reads_batch && item.is_tracked) };
        for (measure, amount) in [count, item.len() as i64].into_iter().enumerate() {
            changes[place + 1][measure] += amount;
            changes[last_reads.get(&id).unwrap_or(&place) + 1][measure] -= amount;
        }
    }
    let add = |sum: &mut [i64; 2], change: &[i64; 2]| {
        *sum = [sum[0] + change[0], sum[1] + change[1]];
        Some(*sum)
    };
    changes.iter().scan([0; 2], add).collect()
}

/// For each item that is computed from parameters alone, the first of them.
fn first_parameters(graph: &Graph) -> Vec<Option<Parameter>> {
    let mut first = vec![None; graph.len()];
    for id in (0..graph.len()).filter(|&id| !graph[id].reads_batch) {
        first[id] = graph.parameter(id).or_else(|| graph[id].inputs.iter().find_map(|&input| first[input]));
    }
    first
}

impl Sequence {
    pub(super) fn new(graph: &Graph) -> Self {
        let steps = ordered(graph);
        let crossing = crossing(graph, &steps);
        let first_parameters = first_parameters(graph);
        let mut uses = HashMap::<Owner, usize>::new();
        let mut products = Vec::new();
        let mut earliest = 0;
        for (place, &id) in steps.iter().enumerate() {
            let item = &graph[id];
            let owners = match &item.kind {
                &Kind::Op(Op::Foreign(island)) => vec![Owner::Island(island)],
                Kind::Op(Op::Conv(_)) | Kind::Product { .. } if item.reads_batch => item
                    .inputs
                    .iter()
                    .filter_map(|&input| first_parameters[input])
                    .map(Owner::Weight)
                    .collect(),
                kind => kind.matrices().into_iter().map(Owner::Weight).collect(),
            };
            if owners.is_empty() {
                continue;
            }
            let anchor = |owner| {
                let earlier = uses.entry(owner).or_default();
                *earlier += 1;
                (owner, *earlier - 1)
            };
            let anchors = owners.into_iter().map(anchor).collect();
            // Of equal places the last, so that an activation stays with the layer before it.
            let start = (earliest..=place).rev().min_by_key(|&start| crossing[start]).unwrap_or(place);
            let is_lookup = matches!(item.kind, Kind::Embedding(_));
            products.push(Product { anchors, is_lookup, start, live: crossing[start][0] });
            earliest = place + 1;
        }
        Self { steps, products }
    }

    /// The products that each block has. A block starts where fewer activations are live than on either side.
    pub(super) fn blocks(&self) -> Vec<Range<usize>> {
        let products = &self.products;
        let live = |product: usize| products[product].live;
        let candidates: Vec<usize> = (1..products.len()).collect();
        let mut starts = Vec::new();
        for level in candidates.chunk_by(|&before, &after| live(before) == live(after)) {
            let [before, after] = [level[0] - 1, level[level.len() - 1] + 1];
            let is_higher = |side: usize| !(1..products.len()).contains(&side) || live(side) > live(level[0]);
            if is_higher(before) && is_higher(after) {
                // The embeddings that a model starts with are one block.
                starts.extend(
                    level.iter().filter(|&&it| !(products[it].is_lookup && products[it - 1].is_lookup)),
                );
            }
        }
        let mut blocks = Vec::new();
        let mut start = 0;
        for end in starts.into_iter().chain([products.len()]) {
            while end - start > MOST_PRODUCTS {
                let next =
                    (start + 1..=start + MOST_PRODUCTS).rev().min_by_key(|&it| live(it)).unwrap_or(end);
                blocks.push(std::mem::replace(&mut start, next)..next);
            }
            blocks.push(std::mem::replace(&mut start, end)..end);
        }
        blocks
    }

    pub(super) fn anchors(&self, products: Range<usize>) -> impl Iterator<Item = Anchor> {
        self.products[products].iter().flat_map(|product| product.anchors.iter().copied())
    }

    /// The steps of each block, where all but the first start at these `anchors`.
    ///
    /// They may be another graph's. A block whose anchor this one lacks, as a shorter recurrence does, is empty.
    pub(super) fn cut(&self, anchors: &[Anchor]) -> Vec<Range<usize>> {
        let starts: HashMap<Anchor, usize> = self
            .products
            .iter()
            .flat_map(|product| product.anchors.iter().map(|&anchor| (anchor, product.start)))
            .collect();
        let mut blocks = Vec::new();
        let mut end = self.steps.len();
        for anchor in anchors.iter().rev() {
            let start = starts.get(anchor).map_or(end, |&start| start.min(end));
            blocks.push(start..std::mem::replace(&mut end, start));
        }
        blocks.push(0..end);
        blocks.reverse();
        blocks
    }
}
