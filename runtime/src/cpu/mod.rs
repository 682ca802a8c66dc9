//! Runs experts on the CPU.

mod batch;
mod executor;
pub mod kernels;
mod lanes;
mod openmp;
pub mod placement;
pub mod pool;
mod tasks;

pub use executor::{CpuExecutor, Output};
pub use ftgen_core::os::topology;
pub use ftgen_core::{object, tier};
pub use openmp::OpenMp;
