//! The accuracy contract.

use crate::named_enum;

named_enum! {
    /// The bound on the relative L2 error against f64 arithmetic on the exactly dequantized weights.
    Precision, "precision" {
        /// At most 2.5e-2.
        #[default]
        Fast = "fast",
        /// At most 6e-3.
        Precise = "precise",
        /// At most 1.5e-1. It is `Fast`, except that a GPU multiplies prompts in FP8 where the card and the format allow.
        Fp8 = "fp8",
    }
}

impl Precision {
    /// Those that are built and checked unless one is named.
    #[doc(hidden)]
    pub const USUAL: &[Self] = &[Self::Fast, Self::Precise];

    /// The one that is named, or else the usual ones.
    #[doc(hidden)]
    pub fn named_or_usual(named: Option<&Self>) -> &[Self] {
        named.map_or(Self::USUAL, std::slice::from_ref)
    }

    /// The bound, for each token.
    pub const fn tolerance(self) -> f64 {
        match self {
            Self::Fast => 2.5e-2,
            Self::Precise => 6e-3,
            Self::Fp8 => 1.5e-1,
        }
    }

    /// The precision whose arithmetic it has wherever it has none of its own.
    #[doc(hidden)]
    pub const fn basis(self) -> Self {
        if let Self::Fp8 = self { Self::Fast } else { self }
    }

    /// The int8 planes that hold an activation.
    #[doc(hidden)]
    pub const fn planes(self) -> usize {
        match self {
            Self::Fast | Self::Fp8 => 1,
            Self::Precise => 2,
        }
    }
}
