//! What a running instance says of itself.

use serde::Serialize;

use crate::{Backend, GpuReport, Precision};

/// How the experts are being run, and every way in which that is less than it could be.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Never `Auto`.
    pub backend: Backend,
    /// The accuracy contract.
    pub precision: Precision,
    /// The CPU tier, if the CPU computes.
    pub isa: Option<String>,
    /// The CPU threads that compute.
    pub threads: usize,
    /// The logical CPUs that they may run on.
    pub cores: Vec<usize>,
    /// The experts' bytes in host memory, or mapped from a packed file.
    pub host_bytes: u64,
    /// The GPU's cache and split, on a GPU backend.
    pub gpu: Option<GpuReport>,
    /// Each fallback, with its reason.
    pub fallbacks: Vec<String>,
}
