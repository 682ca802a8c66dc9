//! The GPU side.

pub mod ahead;
pub mod buffers;
pub mod cache;
pub mod cards;
pub mod decode;
pub mod driver;
pub mod executor;
pub mod handshake;
pub mod host;
pub mod pinning;
pub mod prefill;
pub mod step;

pub use executor::{GpuExecutor, GpuReport};
pub use ftgen_core::compiler;
