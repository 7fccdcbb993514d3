//! The types in which weights are exported.

use half::{bf16, f16};

/// Values that share a scale in Q8_0.
pub(super) const BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Encoding {
    F32,
    Bf16,
    F16,
    #[value(name = "q8_0")]
    Q8,
}

impl Encoding {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Q8 => "q8_0",
        }
    }

    pub(super) fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::Bf16 | Self::F16 => 2 * values,
            Self::Q8 => values / BLOCK * (2 + BLOCK),
        }
    }

    /// The bytes of some of the tensor called `name`: whole blocks, for Q8_0. It fails rather than lose a value.
    pub(super) fn encode(self, name: &str, values: &[f32]) -> Result<Vec<u8>, String> {
        let largest = match self {
            Self::F32 => f32::MAX,
            Self::Bf16 => bf16::MAX.to_f32(),
            Self::F16 => f16::MAX.to_f32(),
            Self::Q8 => 127.0 * f16::MAX.to_f32(),
        };
        if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > largest) {
            return Err(match value.is_finite() {
                true => {
                    format!("`{name}` holds {value}, which {} cannot; use --dtype bf16 or f32", self.name())
                }
                false => format!("`{name}` holds {value}, so these weights are of no use"),
            });
        }
        let mut bytes = Vec::with_capacity(self.bytes(values.len()));
        match self {
            Self::F32 => values.iter().for_each(|value| bytes.extend(value.to_le_bytes())),
            Self::Bf16 => values.iter().for_each(|&value| bytes.extend(bf16::from_f32(value).to_le_bytes())),
            Self::F16 => values.iter().for_each(|&value| bytes.extend(f16::from_f32(value).to_le_bytes())),
            Self::Q8 => values.chunks(BLOCK).for_each(|block| quantise(block, &mut bytes)),
        }
        Ok(bytes)
    }
}

/// A scale in f16, and each value as a signed byte's worth of it.
fn quantise(block: &[f32], bytes: &mut Vec<u8>) {
    let scale = block.iter().fold(0.0_f32, |most, value| most.max(value.abs())) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    bytes.extend(f16::from_f32(scale).to_le_bytes());
    bytes.extend(block.iter().map(|value| (value * inverse).round() as i8 as u8));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_beyond_the_type_is_an_error_and_not_infinity() {
        assert!(Encoding::F16.encode("w", &[7e4]).unwrap_err().contains("`w` holds 70000, which f16 cannot"));
        assert!(Encoding::F32.encode("w", &[f32::NAN]).is_err());
        assert_eq!(Encoding::Bf16.encode("w", &[65_536.0]).unwrap(), [0x80, 0x47]);
    }
}
