//! Runs experts on the CPU.

mod batch;
mod executor;
mod features;
pub mod kernels;
pub mod object;
mod openmp;
pub mod placement;
pub mod pool;
mod tasks;
pub mod tier;
pub mod topology;

pub use executor::{CpuExecutor, Output};
