//! From a model's name or files to layer specs and packed records: GGUF, safetensors, packed files and presets.
//!
//! [`Model::open`] reads headers alone. Weights are read one expert at a time, by [`Model::pack_expert`].
//!
//! This crate is a part of ftgen. The stable interface is what `ftgen` and `ftgen-runtime` export.

mod error;
mod model;
mod options;
mod packed;
mod presets;

pub use error::{CheckpointError, Result};
pub use model::{Layer, Model};
pub use options::{ACTIVATIONS, ModelOptions};
pub use packed::MappedLayer;
pub use presets::preset_names;
