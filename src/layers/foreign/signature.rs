//! What a module's cost depends on, and the ways in which its inputs might shrink with the batch.

use std::sync::Arc;

use candle_core::DType;

use crate::params::Binding;

/// Guesses that are tried before a module is measured at its full size instead.
const MOST_GUESSES: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Input {
    pub dims: Vec<usize>,
    pub dtype: DType,
    pub has_gradient: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub inputs: Vec<Input>,
    /// What it computes in.
    pub dtype: DType,
    pub binding: Arc<Binding>,
    /// For each of the binding's tensors, whether it is trained.
    pub trained: Vec<bool>,
}

impl Signature {
    /// Which tensors, and then which inputs, have a gradient.
    pub(super) fn gradients(&self) -> Vec<bool> {
        self.trained.iter().copied().chain(self.inputs.iter().map(|input| input.has_gradient)).collect()
    }

    /// The first dimension of the first input.
    pub(super) fn rows(&self) -> usize {
        self.inputs.first().and_then(|first| first.dims.first().copied()).unwrap_or(0)
    }

    pub(super) fn input_bytes(&self) -> u64 {
        self.inputs.iter().map(|input| bytes(&input.dims, input.dtype)).sum()
    }
}

pub(super) fn bytes(dims: &[usize], dtype: DType) -> u64 {
    dims.iter().fold(dtype.size_in_bytes() as u64, |size, &dim| size.saturating_mul(dim as u64)).min(1 << 56)
}

/// A signature at every number of rows: some of its dimensions are proportional to them, and the rest are fixed.
#[derive(Clone)]
pub(super) struct Family {
    pub full: Signature,
    /// Of `full`.
    pub rows: usize,
    /// For each dimension of each input.
    scales: Vec<Vec<bool>>,
}

impl Family {
    /// In which nothing shrinks.
    pub(super) fn fixed(full: &Signature) -> Self {
        let scales = full.inputs.iter().map(|input| vec![false; input.dims.len()]).collect();
        Self { full: full.clone(), rows: full.rows(), scales }
    }

    /// In which the dimensions shrink that differ in `cut`, a micro-batch of `cut_rows` out of `rows`.
    /// `None` unless each input has at most one such dimension, and it shrinks in proportion.
    pub(super) fn between(
        full: &Signature,
        rows: usize,
        cut: &[Vec<usize>],
        cut_rows: usize,
    ) -> Option<Self> {
        let differences = |(input, cut): (&Input, &Vec<usize>)| {
            let scales: Vec<bool> = input.dims.iter().zip(cut).map(|(whole, cut)| whole != cut).collect();
            (scales.iter().filter(|&&scales| scales).count() <= 1).then_some(scales)
        };
        let scales = full.inputs.iter().zip(cut).map(differences).collect::<Option<_>>()?;
        let family = Self { full: full.clone(), rows, scales };
        let same = |rows, dims: Vec<&Vec<usize>>| family.at(rows).inputs.iter().map(|x| &x.dims).eq(dims);
        let whole = full.inputs.iter().map(|input| &input.dims).collect();
        (same(cut_rows, cut.iter().collect()) && same(rows, whole)).then_some(family)
    }

    /// The likeliest first. A mask or a table may have the batch's size by chance, so shapes cannot tell
    /// which is right. But any guess that the module accepts will do: each leads to the same full size.
    pub(super) fn guesses(full: &Signature) -> Vec<Self> {
        let rows = full.rows();
        // Each with how far down its inputs' lists of choices it is.
        let mut guesses: Vec<(usize, Vec<Vec<bool>>)> = vec![(0, Vec::new())];
        for (index, input) in full.inputs.iter().enumerate() {
            let choices = choices(&input.dims, rows, index == 0);
            let extended = guesses.iter().flat_map(|(rank, scales)| {
                let choices = choices.iter().enumerate();
                choices.map(move |(place, choice)| {
                    (rank + place, [&scales[..], std::slice::from_ref(choice)].concat())
                })
            });
            guesses = extended.collect();
            guesses.sort_by_key(|guess| guess.0);
            guesses.truncate(MOST_GUESSES);
        }
        guesses.into_iter().map(|(_, scales)| Self { full: full.clone(), rows, scales }).collect()
    }

    pub(super) fn is_fixed(&self) -> bool {
        !self.scales.iter().flatten().any(|&scales| scales)
    }

    /// The dimension of an input that shrinks, or the first of them.
    pub(super) fn axis(&self, input: usize) -> Option<usize> {
        self.scales.get(input)?.iter().position(|&scales| scales)
    }

    pub(super) fn at(&self, rows: usize) -> Signature {
        let mut signature = self.full.clone();
        for (input, scales) in signature.inputs.iter_mut().zip(&self.scales) {
            for (dim, _) in input.dims.iter_mut().zip(scales).filter(|pair| *pair.1) {
                *dim = *dim / self.rows * rows;
            }
        }
        signature
    }

    /// Only up to the full size, since a smaller batch may have had too few samples to tell of a larger one.
    pub(super) fn contains(&self, signature: &Signature) -> bool {
        signature.rows() <= self.rows && self.at(signature.rows()) == *signature
    }
}

/// Which of one input's dimensions might shrink, the likeliest choice first.
fn choices(dims: &[usize], rows: usize, is_first_input: bool) -> Vec<Vec<bool>> {
    let leads = dims.first().is_some_and(|first| first.is_multiple_of(rows));
    let choice = |leading: bool, others: bool| {
        let scales = |(axis, &dim): (usize, &usize)| if axis == 0 { leading } else { others && dim == rows };
        dims.iter().enumerate().map(scales).collect::<Vec<bool>>()
    };
    let mut all = vec![choice(leads, false)];
    let rest = [choice(false, false), choice(leads, true), choice(false, true)];
    for choice in rest {
        if !all.contains(&choice) && (!is_first_input || choice[0]) {
            all.push(choice);
        }
    }
    all
}
