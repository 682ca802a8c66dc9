//! Runs the expert layers of Mixture-of-Experts models with the kernels that ftgen generates.
//!
//! This crate needs no LLVM: it loads a [`Bundle`] that `ftgen build` wrote. The modules hidden from these pages serve
//! the generator and the tests, and may change in any release.

pub mod cache;
#[doc(hidden)]
pub mod cpu;
mod experts;
#[doc(hidden)]
pub mod gpu;
mod handover;
#[doc(hidden)]
pub mod host_cache;
#[doc(hidden)]
pub mod load;
mod model;
mod options;
#[doc(hidden)]
pub mod profile;
#[doc(hidden)]
pub mod reference;
mod report;
#[doc(hidden)]
pub mod setup;
#[doc(hidden)]
pub mod step;
#[doc(hidden)]
pub mod store;
mod strided;
mod threads;
#[doc(hidden)]
pub mod trace;

pub use cpu::OpenMp;
pub use experts::Experts;
pub use ftgen_checkpoint::{LayerConfig, MemoryTensor, ModelOptions};
pub use ftgen_core::{Bundle, Error, Precision, Result};
#[doc(hidden)]
pub use ftgen_core::{abi, bundle, disk, kernel_struct, os::memory};
pub use gpu::GpuReport;
pub use gpu::ahead::LookAheadReport;
pub use gpu::step::abi::Stats as CacheStats;
pub use handover::Handover;
pub use host_cache::DiskReport;
pub use load::Progress;
pub use model::{Layer, Model};
pub use options::{Backend, Options, Policy, Pools, Wait};
pub use report::{Report, Statistics};
pub use step::{DeviceArray, DeviceStep, Dtype, HostStep};
pub use strided::Step;
pub use threads::{Team, Threads};
