//! The GPU side.

pub mod cache;
pub mod decode;
pub mod driver;
pub mod executor;
pub mod handshake;
pub mod link;
pub mod prefill;
pub mod step;

pub use executor::{GpuExecutor, GpuReport};
pub use ftgen_core::compiler;
