//! What the generator and the runtime share: the kernels' ABI, bundles, targets, the GPU compilers and the calls to
//! the operating system.
//!
//! This crate is a part of ftgen. The stable interface is what `ftgen` and `ftgen-runtime` export.

pub mod abi;
pub mod bundle;
pub mod compiler;
pub mod disk;
mod error;
mod features;
pub mod interrupt;
pub mod libraries;
mod names;
pub mod object;
pub mod os;
pub mod output;
mod precision;
mod size;
pub mod target;
pub mod tier;
pub mod workers;

pub use bundle::Bundle;
pub use error::{Error, Result};
pub use precision::Precision;
pub use size::Size;
