//! The layout and the levels of quantised blocks.
//!
//! A row is cut into blocks of 64 elements, the last one padded with zeros. A block is its largest magnitude
//! as an f32, and then a level for each element. An element's value is the product of the two.

pub(crate) const BLOCK: usize = 64;
pub(super) const SCALE_BYTES: usize = size_of::<f32>();

/// What a block's levels stand for. The kernels number them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub(crate) enum Code {
    /// `q / 127`, for `q` from -127 to 127.
    Int8,
    /// One of [`NF4`]. The even element has a byte's low four bits.
    Nf4,
    /// `(q / 127)²` with `q`'s sign, so that small elements keep their size beside large ones.
    FirstMoment,
    /// `(q / 255)⁴`, for `q` from 0 to 255: its root is spaced as the first moment is. Only zero gets level zero,
    /// since an update divides by it.
    SecondMoment,
}

/// The quantiles of a normal distribution that QLoRA (Dettmers, Pagnoni, Holtzman and Zettlemoyer) defines.
pub(super) const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// Both levels of each byte.
static NF4_PAIRS: [[f32; 2]; 256] = {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < 256 {
        pairs[byte] = [NF4[byte & 15], NF4[byte >> 4]];
        byte += 1;
    }
    pairs
};

/// Uniform in `[0, 1)`. A moment changes by less than a level in most steps, so rounding to the nearest would
/// stall it. It is rounded up with the probability of its fraction instead.
#[inline(always)]
pub(super) fn dither(index: u32) -> f32 {
    let mut bits = index.wrapping_mul(0x9e37_79b1);
    bits = (bits ^ bits >> 15).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    (bits >> 8) as i32 as f32 / (1 << 24) as f32
}

/// The whole part of `level`, which is at least zero, and at most `most` afterwards. A NaN gives `most`.
#[inline(always)]
fn whole(level: f32, most: f32) -> i32 {
    let level = if level < most { level } else { most };
    // SAFETY: it lies from 0 to `most`. The checked cast does not vectorise.
    unsafe { level.to_int_unchecked() }
}

impl Code {
    pub(crate) fn block_bytes(self) -> usize {
        SCALE_BYTES + if self == Self::Nf4 { BLOCK / 2 } else { BLOCK }
    }

    pub(crate) fn row_bytes(self, width: usize) -> usize {
        width.div_ceil(BLOCK).saturating_mul(self.block_bytes())
    }

    /// Fills `values` from a stored `row`, from the even `column` on.
    #[inline(always)]
    pub(crate) fn decode_row(self, row: &[u8], mut column: usize, mut values: &mut [f32]) {
        while !values.is_empty() {
            let within = column % BLOCK;
            let (part, rest) = values.split_at_mut((BLOCK - within).min(values.len()));
            let block = &row[column / BLOCK * self.block_bytes()..][..self.block_bytes()];
            self.decode_block(block, within, part);
            column += part.len();
            values = rest;
        }
    }

    #[inline(always)]
    fn decode_block(self, block: &[u8], first: usize, values: &mut [f32]) {
        let Some((scale, levels)) = block.split_first_chunk() else { return };
        let scale = f32::from_le_bytes(*scale);
        if self == Self::Nf4 {
            let levels = &levels[first / 2..];
            let (pairs, last) = values.as_chunks_mut();
            for (pair, &byte) in pairs.iter_mut().zip(levels) {
                *pair = NF4_PAIRS[usize::from(byte)];
            }
            if let [last] = last {
                *last = NF4[usize::from(levels[pairs.len()] & 15)];
            }
            return values.iter_mut().for_each(|value| *value *= scale);
        }
        let pairs = values.iter_mut().zip(&levels[first..]);
        let signed = |byte: u8| f32::from(byte as i8) * (1.0 / 127.0);
        match self {
            Self::FirstMoment => pairs.for_each(|(value, &q)| *value = scale * (signed(q) * signed(q).abs())),
            Self::SecondMoment => pairs.for_each(|(value, &q)| {
                let root = f32::from(q) * (1.0 / 255.0);
                *value = scale * ((root * root) * (root * root));
            }),
            _ => pairs.for_each(|(value, &q)| *value = scale * signed(q)),
        }
    }

    /// Fills a stored `row` from `values`. `noise` is the index of its first element's [`dither`].
    #[inline(always)]
    pub(crate) fn encode_row(self, values: &[f32], mut noise: u32, row: &mut [u8]) {
        for (values, block) in values.chunks(BLOCK).zip(row.chunks_exact_mut(self.block_bytes())) {
            let mut padded = [0.0; BLOCK];
            padded[..values.len()].copy_from_slice(values);
            self.encode_block(padded, noise, block);
            noise = noise.wrapping_add(BLOCK as u32);
        }
    }

    #[inline(always)]
    fn encode_block(self, values: [f32; BLOCK], noise: u32, block: &mut [u8]) {
        // By their bits, among which a NaN is the largest, so that it spoils its block instead of vanishing.
        let scale = f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
        let (head, levels) = block.split_at_mut(SCALE_BYTES);
        head.copy_from_slice(&scale.to_le_bytes());
        let divisor = if scale == 0.0 { 1.0 } else { scale };
        let mut shares = values;
        shares.iter_mut().for_each(|share| *share /= divisor);

        if self == Self::Nf4 {
            let mut nearest = [0u32; BLOCK];
            for neighbours in NF4.windows(2) {
                let middle = (neighbours[0] + neighbours[1]) / 2.0;
                nearest
                    .iter_mut()
                    .zip(&shares)
                    .for_each(|(level, &share)| *level += u32::from(share > middle));
            }
            for (byte, [even, odd]) in levels.iter_mut().zip(nearest.as_chunks().0) {
                *byte = (even | odd << 4) as u8;
            }
            return;
        }
        let with_sign = |level: i32, share: f32| (if share < 0.0 { -level } else { level }) as u8;
        let noise = |lane: usize| dither(noise.wrapping_add(lane as u32));
        let levels = &mut levels[..BLOCK];
        match self {
            Self::FirstMoment => (0..BLOCK).for_each(|lane| {
                let level = whole((shares[lane].abs() * 127.0 * 127.0).sqrt() + noise(lane), 127.0);
                levels[lane] = with_sign(level, shares[lane]);
            }),
            Self::SecondMoment => (0..BLOCK).for_each(|lane| {
                let level = whole((shares[lane].abs().sqrt() * 255.0 * 255.0).sqrt() + noise(lane), 255.0);
                levels[lane] = level.max(i32::from(values[lane] > 0.0)) as u8;
            }),
            // Doubled, so that no compiler can fuse the product with the half that rounds it.
            _ => (0..BLOCK).for_each(|lane| {
                levels[lane] = with_sign((whole(shares[lane].abs() * 254.0, 254.0) + 1) / 2, shares[lane]);
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    fn round_trip(code: Code, values: &[f32], noise: u32) -> Vec<f32> {
        let mut row = vec![0; code.row_bytes(values.len())];
        code.encode_row(values, noise, &mut row);
        let mut decoded = vec![0.0; values.len()];
        code.decode_row(&row, 0, &mut decoded);
        decoded
    }

    #[test]
    fn a_weight_gets_its_nearest_level_and_keeps_it_when_it_is_quantised_again() {
        let values: Vec<f32> = (0..999).map(|index| Key::new(1).normal(index)).collect();
        let int8: Vec<f32> = (-127..=127).map(|q| q as f32 / 127.0).collect();
        for (code, levels) in [(Code::Int8, &int8[..]), (Code::Nf4, &NF4[..])] {
            let once = round_trip(code, &values, 0);
            for (block, decoded) in values.chunks(BLOCK).zip(once.chunks(BLOCK)) {
                let scale = block.iter().fold(0f32, |most, value| most.max(value.abs()));
                for (value, decoded) in block.iter().zip(decoded) {
                    let least =
                        levels.iter().map(|level| (level * scale - value).abs()).fold(f32::MAX, f32::min);
                    assert!((decoded - value).abs() <= least + 1e-6, "{code:?}: {value} became {decoded}");
                }
            }
            assert_eq!(round_trip(code, &once, 0), once, "{code:?}");
        }
    }

    #[test]
    fn a_moment_follows_changes_that_are_smaller_than_a_level() {
        for code in [Code::FirstMoment, Code::SecondMoment] {
            // Each block's first element stays at one, and the rest decay as Adam's second moment does.
            let mut values: Vec<f32> =
                (0..16 * BLOCK).map(|i| if i % BLOCK == 0 { 1.0 } else { 0.1 }).collect();
            for step in 0..500 {
                values.chunks_mut(BLOCK).flat_map(|block| &mut block[1..]).for_each(|value| *value *= 0.999);
                values = round_trip(code, &values, Key::new(step).bits(0) as u32);
            }
            let mean = (values.iter().sum::<f32>() - 16.0) / (16 * (BLOCK - 1)) as f32;
            assert!((mean / (0.1 * 0.999f32.powi(500)) - 1.0).abs() < 0.05, "{code:?}: {mean}");
        }
    }

    #[test]
    fn a_tiny_second_moment_is_not_zero_and_a_nan_is_not_lost() {
        let decoded = round_trip(Code::SecondMoment, &[1.0, 1e-30, 0.0], 0);
        assert!(decoded[0] == 1.0 && decoded[1] > 0.0 && decoded[2] == 0.0, "{decoded:?}");
        assert!(round_trip(Code::Nf4, &[1.0, f32::NAN], 0)[1].is_nan());
        assert_eq!(round_trip(Code::FirstMoment, &[0.0; 3], 0), [0.0; 3]);
    }
}
