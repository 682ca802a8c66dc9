//! When `fast` keeps what the rounding of x to int8 loses; see `docs/arithmetic.md`.

use ftgen_core::Precision;
use ftgen_formats::Format;

/// A granule is coarse if this many of its 32 codes are no larger than `SMALL_CODE`. Gaussian values never are. A looser
/// rule lets a few channels of 100 times the usual size take a token past the bound.
pub const COARSE_FROM: usize = 24;
pub const SMALL_CODE: usize = 8;

/// For a matrix that multiplies x. `precise` has a whole second plane instead.
pub fn is_kept(format: &Format, precision: Precision) -> bool {
    precision.basis() == Precision::Fast && !format.is_float()
}
