//! The GPU's prefill kernels and streaming, on emulated cards and, as ignored tests, on a real one.

mod edges;
mod formats;
mod large;
mod rig;
mod streaming;
