//! What benchmarks and tests need beside the runtime.
#![allow(missing_docs)]

mod cache_model;
mod hook;
mod weights;

pub use cache_model::CacheModel;
pub use hook::CpuHook;
pub use weights::{cold_records, repeated_records, synthetic_records};
