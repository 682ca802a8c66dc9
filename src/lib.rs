//! Generates kernels for the expert layers of Mixture-of-Experts models, and runs them.
//!
//! ```
//! let model = ftgen::Model::open("granite-3.1-1b-a400m")?; // or a folder, a GGUF file, a hub id
//! let mut options = ftgen::Options::default();
//! options.layers = Some(vec![0]);
//! let mut experts = ftgen::load(&model, &options)?;
//!
//! let (x, mut y) = (vec![0.5; 1024], vec![0.0; 1024]);
//! experts.forward(0, &ftgen::HostStep { x: &x, ids: &[3, 17], weights: &[0.6, 0.4] }, &mut y)?;
//! # assert!(y.iter().any(|&value| value != 0.0));
//! # Ok::<(), ftgen::Error>(())
//! ```
//!
//! This crate adds the generator, which needs LLVM at run time, to `ftgen-runtime`. A program that ships a [`Bundle`]
//! can depend on that crate alone.
#![warn(missing_docs)]

#[doc(hidden)]
#[allow(missing_docs)]
pub mod embed;
#[doc(hidden)]
pub mod kernels;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod measure;

pub use ftgen_runtime::{
    Backend, Bundle, CacheStats, DeviceArray, DeviceStep, DiskReport, Dtype, Error, Experts, GpuReport, Handover,
    HostStep, Layer, LayerConfig, LookAheadReport, MemoryTensor, Model, ModelOptions, OpenMp, Options, Policy, Pools,
    Precision, Progress, Report, Result, Statistics, Step, Team, Threads, Wait, cache,
};
pub use kernels::{Targets, build, load, load_with_progress};
