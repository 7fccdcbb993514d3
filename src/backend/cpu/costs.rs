//! The CPU's cost tables, one for each instruction set. Plans depend on their ratios only.

use super::level::{Dots, Isa, Level};
use super::pairs;
use crate::backend::Work;

const NANOSECONDS_PER_CALL: f64 = 3000.0;

/// What two cores of a server processor do in a nanosecond.
struct Rates {
    flops: f64,
    bytes: f64,
    /// Conversions to or from 16 bits. On most processors one costs more than the two bytes that it saves.
    halves: f64,
    functions: f64,
}

impl Rates {
    fn of(level: Level) -> Self {
        match level.isa() {
            Isa::Baseline => Self { flops: 40.0, bytes: 25.0, halves: 6.0, functions: 1.5 },
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Self { flops: 140.0, bytes: 30.0, halves: 12.0, functions: 5.0 },
            // Fitted to whole steps on AMD's Zen 5.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if level.dots() == Dots::Native => {
                Self { flops: 300.0, bytes: 32.0, halves: 100.0, functions: 10.0 }
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Self { flops: 300.0, bytes: 40.0, halves: 1.0 / 0.06, functions: 10.0 },
            // Not measured: AVX2's, since four NEON pipes do as much in a cycle.
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Self { flops: 140.0, bytes: 30.0, halves: 12.0, functions: 5.0 },
        }
    }
}

/// How many times faster a product is in pairs, on Zen 5: the instruction's peak is twice f32's, less the packing.
///
/// Arm's processors differ too much to count on a gain. An emulation is charged as x86's instruction, to get its plans.
/// AMX's gain is not measured: its peak is 16 times f32's, but packing and the caches leave far less.
fn gain_of_pairs(level: Level) -> f64 {
    if level.has_amx() {
        return 4.0;
    }
    if cfg!(target_arch = "aarch64") && level.dots() == Dots::Native { 1.0 } else { 1.9 }
}

pub(super) fn nanoseconds(level: Level, work: Work) -> u64 {
    let rates = Rates::of(level);
    let is_paired = work.tiled.is_some_and(|dtype| pairs::is_paired(level, dtype));
    let direct = work.flops / if is_paired { gain_of_pairs(level) } else { 1.0 };
    let shortcut = work.shortcut.filter(|_| !work.tiled.is_some_and(|dtype| pairs::outrun_f32(level, dtype)));
    let multiplying = shortcut
        .map_or(direct, |flops| flops[usize::from(is_paired && gain_of_pairs(level) > 1.0)])
        / rates.flops;
    let moving = work.bytes / rates.bytes + work.halves / rates.halves;
    (NANOSECONDS_PER_CALL + multiplying + moving + work.functions / rates.functions) as u64
}
