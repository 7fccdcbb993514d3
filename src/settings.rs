//! The choices that a user makes by name: in a config, in a flag, or on a builder.

use serde::{Deserialize, Serialize};

use crate::Error;

/// Declares an enum whose variants print, parse and serialise as the given words.
macro_rules! named_choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] $variant,)+
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = Error;
            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Error::Input(format!("`{text}` is not one of {}", [$($word),+].join(", ")))),
                }
            }
        }
    };
}

named_choice! {
    /// Which savings the planner may use.
    Mode {
        /// 16-bit regions and recomputation, as the budget or the speed calls for them.
        #[default]
        Auto = "auto",
        /// All f32, and no forward runs twice.
        Baseline = "baseline",
        /// Every eligible block in 16 bits, and no forward runs twice.
        Amp = "amp",
        /// All f32, with recomputation.
        Checkpoint = "checkpoint",
        /// Every eligible block in 16 bits, with recomputation.
        Both = "both",
    }
}

named_choice! {
    /// The type of the 16-bit regions.
    Half {
        /// bf16 where the device has it, else f16.
        #[default]
        Auto = "auto",
        /// f32's range, with 8 bits of precision. It needs no loss scaling.
        Bf16 = "bf16",
        /// 11 bits of precision in a narrow range, with dynamic loss scaling.
        F16 = "f16",
    }
}

named_choice! {
    /// An update rule, as PyTorch defines it.
    OptimizerKind {
        /// Gradient descent, with optional momentum.
        #[default]
        Sgd = "sgd",
        /// RMSprop, not centred, with optional momentum.
        RmsProp = "rmsprop",
        /// Adam, whose weight decay is added to the gradient.
        Adam = "adam",
        /// Adam with decoupled weight decay.
        AdamW = "adamw",
    }
}

named_choice! {
    /// How the learning rate falls once its warm-up is over.
    Decay {
        /// It stays.
        #[default]
        Constant = "constant",
        /// Along half a cosine, to zero.
        Cosine = "cosine",
        /// Along a line, to zero.
        Linear = "linear",
    }
}

named_choice! {
    /// How frozen matrices are held. An embedding and the output layer are never quantised.
    Quantize {
        /// In their file's type, which changes no result.
        #[default]
        None = "none",
        /// 8 bits an element, with a scale for each 64.
        Int8 = "int8",
        /// QLoRA's 4-bit normal floats, with a scale for each 64.
        Nf4 = "nf4",
    }
}

named_choice! {
    /// How an optimizer's moments are held.
    OptimizerState {
        /// As PyTorch holds them.
        #[default]
        F32 = "f32",
        /// 8 bits an element, with a scale for each 64. Small parameters keep f32.
        Int8 = "int8",
    }
}
