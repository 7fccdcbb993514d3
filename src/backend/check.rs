//! Runs each operation on two back ends, from the same seeded inputs, and says how far apart they are.

use candle_core::{DType, Device, Tensor};

use super::array::Array;
use super::executor::Backend;
use crate::Result;
use crate::random::Key;

/// The random cases of each operation that a user's check runs: two large, two aligned and four small.
pub(crate) const ROUNDS: u64 = 8;

/// An operation's name, and a random case of it that returns the arrays which its calls wrote.
pub(crate) type Case = (&'static str, fn(&mut Draw) -> Result<Vec<Array>>);

/// One operation in one type, over several random shapes.
pub(crate) struct Finding {
    pub operation: &'static str,
    pub dtype: DType,
    /// The largest difference, as a share of its output's largest magnitude.
    pub error: f64,
    pub tolerance: f64,
}

impl Finding {
    pub(crate) fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Compares `subject` with `reference` on each case of `families`, `rounds` times, in each of `dtypes`.
pub(crate) fn compare(
    families: &[&[Case]],
    subject: &Backend,
    reference: &Backend,
    dtypes: &[DType],
    rounds: u64,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for &(operation, case) in families.iter().copied().flatten() {
        for &dtype in dtypes {
            let mut error = 0.0f64;
            for round in 0..rounds {
                let key = Key::new(round).named(operation);
                let large = round % 4 == 1;
                let aligned = round % 4 == 3;
                let run = |backend| case(&mut Draw { backend, dtype, key, drawn: 0, large, aligned });
                for (got, expected) in run(subject)?.iter().zip(run(reference)?) {
                    error = error.max(distance(&got.read()?, &expected.read()?));
                }
            }
            // For 16 bits, two units in the last place: two roundings of nearly equal sums.
            let tolerance = match dtype {
                DType::BF16 => 1.6e-2,
                DType::F16 => 2e-3,
                _ => 2e-5,
            };
            findings.push(Finding { operation, dtype, error, tolerance });
        }
    }
    Ok(findings)
}

fn distance(got: &[f64], expected: &[f64]) -> f64 {
    let size = expected.iter().fold(1e-3f64, |size, value| size.max(value.abs()));
    let apart = |(a, b): (&f64, &f64)| match (a.is_nan(), b.is_nan()) {
        (false, false) if a == b => 0.0,
        (false, false) => ((a - b).abs() / size).min(f64::INFINITY),
        (true, true) => 0.0,
        _ => f64::INFINITY,
    };
    got.iter().zip(expected).map(apart).fold(0.0, f64::max)
}

/// Seeded sizes and arrays for one case.
pub(crate) struct Draw<'a> {
    pub backend: &'a Backend,
    /// Of activations.
    pub dtype: DType,
    key: Key,
    drawn: u64,
    /// Whether sizes should cross the kernels' tile and thread boundaries.
    pub large: bool,
    /// Whether sizes are multiples of eight, as in real models, for vector loads and tensor cores.
    aligned: bool,
}

impl Draw<'_> {
    pub(crate) fn next(&mut self) -> Key {
        self.drawn += 1;
        self.key.child(self.drawn)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.next().below(0, bound as u64) as usize
    }

    pub(crate) fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    /// From 1 to `small`, or in a large round from `large / 2` to `large`.
    pub(crate) fn size(&mut self, small: usize, large: usize) -> usize {
        let size = if self.large { large - self.below(large / 2) } else { 1 + self.below(small) };
        if self.aligned { size.next_multiple_of(8) } else { size }
    }

    pub(crate) fn filled(
        &mut self,
        dims: &[usize],
        dtype: DType,
        value: impl Fn(Key, u64) -> f32,
    ) -> Result<Array> {
        let key = self.next();
        let out = self.backend.empty(dims, dtype)?;
        let values = Tensor::from_iter((0..out.len() as u64).map(|index| value(key, index)), &Device::Cpu)?;
        out.store(&values)?;
        Ok(out)
    }

    /// Values in `[-2, 2)` that every type holds exactly, so that no back end rounds them differently.
    pub(crate) fn typed(&mut self, dims: &[usize], dtype: DType) -> Result<Array> {
        self.filled(dims, dtype, |key, index| key.below(index, 256) as f32 / 64.0 - 2.0)
    }

    pub(crate) fn activation(&mut self, dims: &[usize]) -> Result<Array> {
        self.typed(dims, self.dtype)
    }

    pub(crate) fn wide(&mut self, dims: &[usize]) -> Result<Array> {
        self.typed(dims, DType::F32)
    }

    pub(crate) fn positive(&mut self, dims: &[usize]) -> Result<Array> {
        self.filled(dims, DType::F32, |key, index| 0.1 + key.uniform(index))
    }

    pub(crate) fn integers(&mut self, dims: &[usize], dtype: DType, bound: usize) -> Result<Array> {
        self.filled(dims, dtype, |key, index| key.below(index, bound as u64) as f32)
    }

    /// An output, full of NaN so that an element left unwritten shows.
    pub(crate) fn output(&mut self, dims: &[usize]) -> Result<Array> {
        self.filled(dims, self.dtype, |_, _| f32::NAN)
    }

    /// Where a call that may work in place writes: half the time, over `x`.
    pub(crate) fn over(&mut self, x: &Array) -> Result<Array> {
        if self.flip() { Ok(x.clone()) } else { self.output(x.dims()) }
    }
}
