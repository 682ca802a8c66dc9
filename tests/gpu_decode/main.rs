//! The GPU's dedup and decode kernels, on emulated cards and, as ignored tests, on a real one.

mod edges;
mod formats;
mod rig;
