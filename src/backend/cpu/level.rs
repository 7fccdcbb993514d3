//! Which instructions the processor has, and which of them the kernels use.

use crate::{Error, Result};

/// The variable that names a [`Level`], in place of the fastest.
const CHOICE: &str = "CKPT_TRAIN_CPU";

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    /// Plain code, which the compiler vectorises for what the target always has.
    Baseline,
    /// AVX2, FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Those, and AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// The same, but products use NEON's fused multiply-add and all its registers.
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// How a product of bf16 activations is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dots {
    /// In f32, like any other.
    Widened,
    /// By an instruction that adds the products of two pairs of bf16 to an f32.
    Native,
    /// As if by that instruction, so that its path can be tested where there is none.
    Emulated,
    /// On Intel's matrix unit. Such a processor has the other instruction too.
    #[cfg(target_arch = "x86_64")]
    Amx,
    /// As if on that unit.
    #[cfg(target_arch = "x86_64")]
    EmulatedAmx,
}

/// Instructions that this processor has. The `unsafe` blocks that dispatch on them rest on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    isa: Isa,
    dots: Dots,
}

impl Level {
    /// Each set's levels follow the narrower sets', and its first is [`Dots::Widened`].
    pub(in crate::backend) fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        let mut add = |is_here: bool, isa, dots| levels.extend(is_here.then_some(Self { isa, dots }));
        add(true, Isa::Baseline, Dots::Widened);
        add(true, Isa::Baseline, Dots::Emulated);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            add(avx2, Isa::Avx2, Dots::Widened);
            add(avx2, Isa::Avx2, Dots::Emulated);
            add(avx2 && !avx512, Isa::Avx2, Dots::EmulatedAmx);
            add(avx512, Isa::Avx512, Dots::Widened);
            add(avx512, Isa::Avx512, Dots::EmulatedAmx);
            let bf16 = avx512 && has!("avx512bf16");
            add(bf16, Isa::Avx512, Dots::Native);
            add(bf16 && super::amx::unit::is_usable(), Isa::Avx512, Dots::Amx);
        }
        #[cfg(target_arch = "aarch64")]
        {
            add(true, Isa::Neon, Dots::Widened);
            add(std::arch::is_aarch64_feature_detected!("bf16"), Isa::Neon, Dots::Native);
        }
        levels
    }

    /// The one that the environment names, or else the fastest.
    pub(in crate::backend) fn chosen() -> Result<Self> {
        match std::env::var_os(CHOICE).filter(|name| !name.is_empty()) {
            Some(name) => Self::named(&name.to_string_lossy()),
            None => Ok(Self::fastest()),
        }
    }

    fn named(name: &str) -> Result<Self> {
        let levels = Self::available();
        levels.iter().copied().find(|level| level.name() == name).ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
            Error::Input(format!("{CHOICE} is `{name}`, but this processor has only: {}", names.join(", ")))
        })
    }

    pub(in crate::backend) fn fastest() -> Self {
        let pays = |level: &Self| {
            level.dots == Dots::Widened || (level.has_bf16() && (level.has_amx() || dots_pay()))
        };
        Self::available().into_iter().rfind(pays).expect("the baseline is always there")
    }

    fn name(self) -> String {
        let dots = match self.dots {
            Dots::Widened => "",
            Dots::Native => "+bf16",
            Dots::Emulated => "+emulated-bf16",
            #[cfg(target_arch = "x86_64")]
            Dots::Amx => "+amx",
            #[cfg(target_arch = "x86_64")]
            Dots::EmulatedAmx => "+emulated-amx",
        };
        format!("{:?}{dots}", self.isa).to_lowercase()
    }

    pub(crate) fn isa(self) -> Isa {
        self.isa
    }

    pub(super) fn dots(self) -> Dots {
        self.dots
    }

    /// Whether it uses the processor's own instructions for bf16.
    pub(super) fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.dots == Dots::Amx {
            return true;
        }
        self.dots == Dots::Native
    }

    /// Whether pairs are multiplied on a matrix unit, real or emulated.
    pub(super) fn has_amx(self) -> bool {
        self.dots != Dots::Widened && !self.pairs_in_registers()
    }

    /// Whether pairs are multiplied in its registers, which a matrix unit may lack the instructions for.
    pub(crate) fn pairs_in_registers(self) -> bool {
        matches!(self.dots, Dots::Native | Dots::Emulated)
    }

    /// Use through [`vectorised`].
    #[inline(always)]
    pub(crate) fn dispatch<R>(self, body: impl FnOnce() -> R) -> R {
        match self.isa {
            Isa::Baseline => body(),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => body(),
            // SAFETY: see `Level`.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => unsafe { avx2(body) },
            // SAFETY: see `Level`.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => unsafe { avx512(body) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) fn avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")]
pub(crate) fn avx512<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Compiles a block once for each instruction set, and runs the one for `level`.
///
/// `vectorised!(cpu.ranges(count, size), |range| { .. })` does so for the body of one of a `Machine`'s loops.
macro_rules! vectorised {
    ($cpu:ident.$each:ident($($argument:expr),* $(,)?), |$($item:pat_param),*| $body:block) => {
        $cpu.$each($($argument,)* &|$($item),*| vectorised!($cpu.level, $body))
    };
    ($level:expr, $body:block) => {
        $level.dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// Whether the bf16 instruction outruns f32's. By the cpufp project's measurements it multiplies twice as fast
/// on AMD's Zen 4 and 5, and half as fast on Intel's Sapphire Rapids.
#[cfg(target_arch = "x86_64")]
fn dots_pay() -> bool {
    let vendor = std::arch::x86_64::__cpuid(0);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
}

#[cfg(not(target_arch = "x86_64"))]
fn dots_pay() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_is_found_by_its_name_and_none_is_emulated_unasked() {
        for level in Level::available() {
            assert_eq!(Level::named(&level.name()).unwrap(), level);
        }
        assert!(!Level::fastest().name().contains("emulated"));
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_known_ones() {
        let message = Level::named("avx3").unwrap_err().to_string();
        assert!(message.contains("CKPT_TRAIN_CPU is `avx3`") && message.contains("baseline, "), "{message}");
    }
}
