//! Sizes, and the budget that a user names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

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
    pub(crate) const fn whole_mib(self) -> Self {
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

impl FromStr for Bytes {
    type Err = Error;

    /// `KiB`, `MiB` and `GiB` are powers of 1,024; `k`, `MB`, `g` and the like, of 1,000.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Self(size.0)),
            _ => Err(Error::Input(format!(
                "`{text}` is not a size; write a positive number and a unit, such as 4GiB, 1.5GB or 512MiB"
            ))),
        }
    }
}

/// The ceiling on memory: the process's resident size on CPU, what it holds of the GPU on CUDA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Budget {
    /// Whatever is free, container limits included.
    #[default]
    Free,
    /// The smallest budget that can run.
    Minimum,
    /// This much.
    Limit(Bytes),
}

impl From<Bytes> for Budget {
    fn from(limit: Bytes) -> Self {
        Self::Limit(limit)
    }
}

impl FromStr for Budget {
    type Err = Error;

    /// A size, `min` or `free`.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "min" => Ok(Self::Minimum),
            "free" => Ok(Self::Free),
            _ => text.parse().map(Self::Limit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        let cases = [("4GiB", 4 << 30), ("4 GB", 4_000_000_000), ("512m", 512_000_000), (" 1.5gib", 3 << 29)];
        for (text, bytes) in cases {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes::new(bytes), "{text}");
        }
        assert_eq!("MIN".parse::<Budget>().unwrap(), Budget::Minimum);
    }

    #[test]
    fn a_bad_size_is_quoted_in_the_error() {
        for text in ["", "0", "-1GiB", "lots", "4 parsecs", "1,5GiB", "NaN"] {
            let message = text.parse::<Budget>().unwrap_err().to_string();
            assert!(message.contains(&format!("`{text}`")), "{message}");
        }
    }

    #[test]
    fn a_whole_mib_size_survives_printing() {
        let size = Bytes::new(123_456_789).whole_mib();
        assert_eq!(size.to_string().parse::<Bytes>().unwrap(), size);
    }
}
