//! The types in which weights are exported.

use half::vec::HalfFloatVecExt;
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
        let is_lost = |value: &&f32| value.is_nan() || value.abs() > largest;
        // Counting vectorises, and searching does not.
        if values.iter().filter(is_lost).count() > 0
            && let Some(value) = values.iter().find(is_lost)
        {
            return Err(match value.is_finite() {
                true => {
                    format!("`{name}` holds {value}, which {} cannot; use --dtype bf16 or f32", self.name())
                }
                false => format!("`{name}` holds {value}, so these weights are of no use"),
            });
        }
        Ok(match self {
            Self::F32 => each(values, f32::to_le_bytes),
            Self::Bf16 => each(values, |value| bf16::from_f32(value).to_le_bytes()),
            Self::F16 => each(&Vec::<f16>::from_f32_slice(values), f16::to_le_bytes),
            Self::Q8 => each(values.as_chunks().0, quantise),
        })
    }
}

fn each<T: Copy, const N: usize>(items: &[T], bytes: impl Fn(T) -> [u8; N]) -> Vec<u8> {
    items.iter().map(|&item| bytes(item)).collect::<Vec<_>>().into_flattened()
}

/// A scale in f16, and each finite value as a signed byte's worth of it.
fn quantise(block: [f32; BLOCK]) -> [u8; 2 + BLOCK] {
    // Magnitudes are in the order of their bits, whose maximum vectorises.
    let scale = f32::from_bits(block.iter().fold(0, |most, value| most.max(value.abs().to_bits()))) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut bytes = [0; 2 + BLOCK];
    bytes[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (byte, value) in bytes[2..].iter_mut().zip(block) {
        // As `round`, which is a call where the processor may lack SSE4.1.
        *byte = (value * inverse + 0.5_f32.next_down().copysign(value)) as i8 as u8;
    }
    bytes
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

    #[test]
    fn a_quantised_value_rounds_half_away_from_zero() {
        for value in
            (-253..254).map(|halves| halves as f32 / 2.0).flat_map(|at| [at.next_down(), at, at.next_up()])
        {
            let mut block = [127.0; BLOCK];
            block[0] = value;
            assert_eq!(quantise(block)[2] as i8, value.round() as i8, "{value}");
        }
    }
}
