//! What a running instance says of itself.

use serde::Serialize;

use crate::{Backend, DiskReport, GpuReport, Precision};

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
    /// The calls that have been served. A captured step counts once, however often it is replayed.
    pub steps: u64,
    /// The GPU's cache and split, on a GPU backend.
    pub gpu: Option<GpuReport>,
    /// With several GPUs, the same for each after the first, in the order of their first layers.
    pub other_gpus: Vec<GpuReport>,
    /// The cache in RAM, where it does not hold every expert.
    pub disk: Option<DiskReport>,
    /// Each fallback, with its reason.
    pub fallbacks: Vec<String>,
}

/// What an instance has done so far. An expert counts once in a step, however many routes it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The calls that have been served. A captured step counts once, however often it is replayed.
    pub steps: u64,
    /// Their tokens.
    pub tokens: u64,
    /// Routed experts that the GPU cache held.
    pub hits: u64,
    /// Routed experts that the GPU cache lacked.
    pub misses: u64,
    /// The misses that were fetched. The CPU computed the others.
    pub fetched: u64,
}
