//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::code::{NF4, SCALE_BYTES, dither};
use super::{BLOCK, Code, Decode, Encode, Slab};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, rows};

/// What each stored level stands for.
fn levels(code: Code) -> Vec<f32> {
    let signed = |byte: u8| f32::from(byte as i8) / 127.0;
    let level = |byte: u8| match code {
        Code::Int8 => signed(byte),
        Code::Nf4 => NF4[usize::from(byte & 15)],
        Code::FirstMoment => signed(byte) * signed(byte).abs(),
        Code::SecondMoment => (f32::from(byte) / 255.0).powi(4),
    };
    (0..=255).map(level).collect()
}

fn decoded(code: Code, bytes: &Array, height: usize, width: usize) -> Result<Tensor> {
    let levels = levels(code);
    let mut values = Vec::new();
    for block in bytes.read::<u8>()?.chunks(code.block_bytes()) {
        let scale = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
        for &byte in &block[SCALE_BYTES..] {
            values.push(scale * levels[usize::from(byte)]);
            if code == Code::Nf4 {
                values.push(scale * levels[usize::from(byte >> 4)]);
            }
        }
    }
    let padded = Tensor::from_vec(values, (height, ()), bytes.tensor()?.device())?;
    Ok(padded.narrow(1, 0, width)?.contiguous()?)
}

/// `[rows, width]` in f32.
pub(in crate::ops) fn values(slab: &Slab) -> Result<Tensor> {
    slab.code
        .map_or_else(|| rows(&slab.array), |code| decoded(code, &slab.array, slab.array.height(), slab.width))
}

impl PortableForm for Decode<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { code, from, to } = *self;
        to.store(&decoded(code, from, to.height(), to.width())?)
    }
}

/// The stored level of `value`, in a block whose largest magnitude is `scale`.
fn level(code: Code, value: f32, scale: f32, noise: f32) -> u8 {
    let share = if scale == 0.0 { 0.0 } else { value / scale };
    let signed = |level: f32| level.copysign(share) as i8 as u8;
    match code {
        Code::Int8 => signed((share.abs() * 127.0).round()),
        Code::Nf4 => NF4.windows(2).filter(|pair| share > (pair[0] + pair[1]) / 2.0).count() as u8,
        Code::FirstMoment => signed(((share.abs() * 127.0 * 127.0).sqrt() + noise).floor().min(127.0)),
        Code::SecondMoment => {
            (((share.sqrt() * 255.0 * 255.0).sqrt() + noise) as u8).max(u8::from(value > 0.0))
        }
    }
}

impl PortableForm for Encode<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { code, noise, from, to } = *self;
        let padding = from.width().next_multiple_of(BLOCK) - from.width();
        let blocks = rows(from)?.pad_with_zeros(1, 0, padding)?.reshape(((), BLOCK))?;
        let scales = blocks.abs()?.max(1)?.to_vec1::<f32>()?;
        let mut noises = (0..).map(|index| dither(noise.wrapping_add(index)));
        let mut bytes = Vec::new();
        for (block, scale) in blocks.to_vec2::<f32>()?.into_iter().zip(scales) {
            let noisy = block.into_iter().zip(&mut noises);
            let levels: Vec<u8> = noisy.map(|(value, noise)| level(code, value, scale, noise)).collect();
            bytes.extend(scale.to_le_bytes());
            match code {
                Code::Nf4 => bytes.extend(levels.chunks(2).map(|pair| pair[0] | pair[1] << 4)),
                _ => bytes.extend(levels),
            }
        }
        to.store(&Tensor::new(bytes, blocks.device())?.to_dtype(DType::U8)?)
    }
}

pub(crate) const CASES: &[Case] = &[("quantisation", quantise)];

fn quantise(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 80), d.size(200, 1100)];
    let mut results = Vec::new();
    for code in [Code::Int8, Code::Nf4, Code::FirstMoment, Code::SecondMoment] {
        let power = if code == Code::SecondMoment { 4 } else { 3 };
        let values = d.filled(&dims, DType::F32, |key, index| key.normal(index).powi(power))?;
        let slab = d.backend.encode(&values, code, d.next().bits(0) as u32)?;
        results.push(slab.array.clone());
        results.push(d.backend.decode(slab, d.dtype)?);
    }
    Ok(results)
}
