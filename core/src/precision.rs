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
    }
}

impl Precision {
    /// The bound, for each token.
    pub const fn tolerance(self) -> f64 {
        match self {
            Self::Fast => 2.5e-2,
            Self::Precise => 6e-3,
        }
    }

    /// The int8 planes that hold an activation.
    #[doc(hidden)]
    pub const fn planes(self) -> usize {
        match self {
            Self::Fast => 1,
            Self::Precise => 2,
        }
    }
}
