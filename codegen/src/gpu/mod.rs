//! The GPU families: one source for CUDA and HIP.

pub mod decode;
pub mod prefill;
pub mod print;
pub mod step;
mod table;
