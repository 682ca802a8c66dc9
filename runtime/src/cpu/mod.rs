//! Runs experts on the CPU.

mod features;
pub mod object;
pub mod placement;
pub mod pool;
pub mod tier;
pub mod topology;
