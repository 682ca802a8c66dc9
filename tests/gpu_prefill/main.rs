//! The GPU's prefill kernels and streaming, on emulated cards and, as ignored tests, on a real one.

mod command;
mod edges;
mod formats;
mod fp8;
mod large;
mod machine_code;
mod rig;
mod streaming;
