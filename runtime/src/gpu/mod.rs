//! The GPU side.

pub mod compiler;
pub mod decode;
pub mod driver;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod libraries;
pub mod prefill;
