//! Counter-based random numbers.
//!
//! Each number is a pure function of a key and an index, so a recomputed block repeats its first
//! pass, and a run's whole random state is its seed and its step. Checkpoints depend on these
//! exact values.

/// Names one stream of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Key(u64);

/// What SplitMix64 adds to its state for each number.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

impl Key {
    /// The root of the keys of one seed.
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// An independent stream for each `index`.
    pub fn child(self, index: u64) -> Self {
        Self(mix(self.bits(index)))
    }

    /// An independent stream for each `name`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.child(byte.into()))
    }

    /// The same stream without its first `count` numbers.
    pub fn skip(self, count: u64) -> Self {
        Self(self.0.wrapping_add(count.wrapping_mul(STEP)))
    }

    /// The stream's 64 bits at `index`.
    #[inline]
    pub fn bits(self, index: u64) -> u64 {
        mix(self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(STEP)))
    }

    /// Uniform in `[0, 1)`.
    #[inline]
    pub fn uniform(self, index: u64) -> f32 {
        (self.bits(index) >> 40) as f32 / (1 << 24) as f32
    }

    /// Standard normal, by Box and Muller's transform.
    pub(crate) fn normal(self, index: u64) -> f32 {
        let bits = self.bits(index);
        let radius = ((bits >> 40) + 1) as f32 / (1 << 24) as f32;
        let turn = (bits & 0xff_ffff) as f32 / (1 << 24) as f32;
        (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * turn).cos()
    }

    /// Uniform in `0..bound`.
    pub fn below(self, index: u64, bound: u64) -> u64 {
        ((u128::from(self.bits(index)) * u128::from(bound)) >> 64) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_splitmix64() {
        // The published first outputs for a state of zero.
        assert_eq!(Key(0).bits(0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(Key(0).bits(1), 0x6e78_9e6a_a1b9_65f4);
    }

    #[test]
    fn skipping_continues_the_stream() {
        assert_eq!(Key::new(5).skip(40).bits(2), Key::new(5).bits(42));
    }

    #[test]
    fn normal_numbers_have_unit_variance() {
        let key = Key::new(3).named("weight");
        let samples: Vec<f32> = (0..40_000).map(|i| key.normal(i)).collect();
        let mean = samples.iter().sum::<f32>() / 40_000.0;
        let variance = samples.iter().map(|x| x * x).sum::<f32>() / 40_000.0;
        assert!(mean.abs() < 0.02 && (variance - 1.0).abs() < 0.03, "{mean} {variance}");
    }
}
