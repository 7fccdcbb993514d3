//! A size in bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An amount of memory. Sums saturate, so an absurd model is too large rather than small again.
///
/// ```
/// # use ckpt_train::Bytes;
/// assert_eq!("1.5GiB".parse::<Bytes>()?, Bytes::mib(1536));
/// # Ok::<(), ckpt_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(u64);

impl Bytes {
    /// Exactly this many bytes.
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    /// This many times 2<sup>20</sup> bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// This many times 2<sup>30</sup> bytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The number of bytes.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The next whole number of MiB, which prints and parses back exactly.
    pub const fn whole_mib(self) -> Self {
        Self::mib(self.0.div_ceil(1 << 20))
    }
}

impl std::ops::Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::ops::Sub for Bytes {
    type Output = Self;
    /// Stops at zero.
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self(0), |sum, size| sum + size)
    }
}

impl fmt::Display for Bytes {
    /// MiB at every scale above one, so that figures in a table compare at a glance.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MIB: u64 = 1 << 20;
        f.pad(&match self.0 {
            n if n < 1024 => format!("{n} B"),
            n if n < MIB => format!("{:.0} KiB", n as f64 / 1024.0),
            n if n % MIB == 0 => format!("{} MiB", n / MIB),
            n => format!("{:.1} MiB", n as f64 / MIB as f64),
        })
    }
}
