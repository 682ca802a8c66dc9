//! The GPU families: one source for CUDA and HIP.

pub mod decode;
pub mod print;
