//! A ceiling on memory, and sizes as users type them.

use std::str::FromStr;

use crate::{Bytes, Error, Result};

impl FromStr for Bytes {
    type Err = Error;

    /// `KiB`, `MiB` and `GiB` are powers of 1,024; `k`, `MB`, `g` and the like, of 1,000.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Self::new(size.0)),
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
