//! The GPU side.

pub mod cache;
pub mod compiler;
pub mod decode;
pub mod driver;
pub mod executor;
pub mod handshake;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod libraries;
pub mod link;
pub mod prefill;
pub mod step;

pub use executor::{GpuExecutor, GpuReport};
