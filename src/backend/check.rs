//! Runs each operation on two back ends, from the same seeded inputs, and says how far apart they are.

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use super::array::Array;
use super::cuda::served::Served;
use super::executor::Backend;
use crate::Result;
use crate::random::Key;

/// The random cases of each operation that a user's check runs: four small, two aligned, one large, and one both.
pub(crate) const ROUNDS: u64 = 8;

/// An operation's name, and a case of it that returns the arrays which its calls wrote.
pub(crate) type Case = (&'static str, fn(&mut Draw) -> Result<Vec<Array>>);

/// One operation in one type, over several random shapes.
pub struct Finding {
    /// Its name.
    pub operation: &'static str,
    /// The type of its activations.
    pub dtype: DType,
    /// The largest difference, as a share of its output's largest magnitude. Infinite after a `failure`.
    pub error: f64,
    /// The largest error that passes.
    pub tolerance: f64,
    /// The error that stopped it.
    pub failure: Option<String>,
    /// On a GPU.
    pub served: Option<Served>,
}

impl Finding {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// A back end, and the one that it must agree with.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    pub subject: &'a Backend,
    pub reference: &'a Backend,
}

impl Pair<'_> {
    /// Runs a case `rounds` times. An error is part of the finding, so that the next case can still run.
    pub(crate) fn compare(self, case: Case, dtype: DType, rounds: u64) -> Finding {
        let outcome =
            (0..rounds).try_fold(0.0f64, |most, round| self.error(case, dtype, round).map(|it| most.max(it)));
        // For 16 bits, two units in the last place: two roundings of nearly equal sums.
        let tolerance = match dtype {
            DType::BF16 => 1.6e-2,
            DType::F16 => 2e-3,
            _ => 2e-5,
        };
        Finding {
            operation: case.0,
            dtype,
            error: *outcome.as_ref().unwrap_or(&f64::INFINITY),
            tolerance,
            failure: outcome.err().map(|cause| cause.to_string()),
            served: self.subject.kernels().take_served(),
        }
    }

    /// For a case of a real layer's size, whose sums are far longer. TF32's error is still thrice the tolerance.
    pub(crate) fn compare_layer(self, case: Case, dtype: DType) -> Finding {
        let finding = self.compare(case, dtype, 1);
        Finding { tolerance: finding.tolerance.max(1e-4), ..finding }
    }

    fn error(self, (operation, case): Case, dtype: DType, round: u64) -> Result<f64> {
        let key = Key::new(round).named(operation);
        let large = round % 4 == 1;
        let aligned = round % 4 == 3 || round % ROUNDS == 5;
        let run = |backend| case(&mut Draw { backend, dtype, key, drawn: 0, large, aligned });
        let mut error = 0.0f64;
        for (got, expected) in run(self.subject)?.iter().zip(run(self.reference)?) {
            error = error.max(distance(&got.read()?, &expected.read()?));
        }
        Ok(error)
    }
}

#[cfg(test)]
impl Pair<'_> {
    /// Panics unless each case of `families` passes, `rounds` times, in each of `dtypes`.
    pub(crate) fn assert_agree(self, families: &[&[Case]], dtypes: &[DType], rounds: u64) {
        let mut failures = Vec::new();
        for &case in families.iter().copied().flatten() {
            let findings = dtypes.iter().map(|&dtype| self.compare(case, dtype, rounds));
            let failed = findings.filter(|finding| !finding.passed());
            failures.extend(failed.map(|finding| (case.0, finding.dtype, finding.error, finding.failure)));
        }
        assert!(failures.is_empty(), "{failures:?}");
    }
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

    /// Values in `[-2, 2)` that use every bit of the activations' type, so that a needless rounding shows.
    /// They are the same in f32, the other `dtype` that they may be held in.
    pub(crate) fn precise(&mut self, dims: &[usize], dtype: DType) -> Result<Array> {
        let round: fn(f32) -> f32 = match self.dtype {
            DType::BF16 => |value| bf16::from_f32(value).to_f32(),
            DType::F16 => |value| f16::from_f32(value).to_f32(),
            _ => |value| value,
        };
        self.filled(dims, dtype, |key, index| round(key.uniform(index) * 4.0 - 2.0))
    }

    pub(crate) fn activation(&mut self, dims: &[usize]) -> Result<Array> {
        self.precise(dims, self.dtype)
    }

    pub(crate) fn wide(&mut self, dims: &[usize]) -> Result<Array> {
        self.precise(dims, DType::F32)
    }

    pub(crate) fn positive(&mut self, dims: &[usize]) -> Result<Array> {
        self.filled(dims, DType::F32, |key, index| 0.1 + key.uniform(index))
    }

    pub(crate) fn integers(&mut self, dims: &[usize], dtype: DType, bound: usize) -> Result<Array> {
        self.filled(dims, dtype, |key, index| key.below(index, bound as u64) as f32)
    }

    /// Values for a gradient to be added to. One time in four, no gradient is asked for.
    pub(crate) fn optional_sums(&mut self, dims: &[usize]) -> Result<Option<Array>> {
        Ok(Some(self.wide(dims)?).filter(|_| self.below(4) > 0))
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
