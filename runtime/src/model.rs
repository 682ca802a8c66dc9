//! A checkpoint, as programs see it.

use std::path::Path;

use ftgen_checkpoint::{MemoryTensor, ModelOptions};
use ftgen_formats::{LayerSpec, RecordLayout};
use serde::Serialize;

use crate::{Error, Options, Result};

/// An opened checkpoint. Opening reads its headers alone.
pub struct Model {
    #[doc(hidden)]
    pub checkpoint: ftgen_checkpoint::Model,
}

/// A layer that has routed experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// The model's own number for it, counting dense layers.
    pub number: usize,
    /// The width of the layer's input and output.
    pub hidden: usize,
    /// The width inside an expert.
    pub intermediate: usize,
    /// How many experts the router chooses from.
    pub experts: usize,
    /// The model's routes per token.
    pub top_k: usize,
    /// Its name, such as `silu`.
    pub activation: String,
    /// Such as `nvfp4`, or `q4_k+q4_k+q6_k` where gate, up and down differ.
    pub format: String,
    /// What an expert takes in host memory and in a GPU slot.
    pub bytes_per_expert: usize,
}

impl Layer {
    pub(crate) fn new(number: usize, spec: &LayerSpec) -> Self {
        let LayerSpec { hidden, intermediate, experts, top_k, .. } = *spec;
        let (activation, format) = (spec.activation.name().to_owned(), spec.format_name());
        let bytes_per_expert = RecordLayout::new(spec).bytes;
        Self { number, hidden, intermediate, experts, top_k, activation, format, bytes_per_expert }
    }
}

impl Model {
    /// Opens a Hugging Face folder or hub id, a GGUF or packed file, a bare `config.json` or a preset. The last two
    /// have seeded synthetic weights.
    ///
    /// ```
    /// let model = ftgen_runtime::Model::open("qwen3.6-35b-a3b")?;
    /// assert_eq!(model.layers()[0].experts, 256);
    /// # Ok::<(), ftgen_runtime::Error>(())
    /// ```
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(name, &ModelOptions::default())
    }

    /// Opens a model, with what its files do not say.
    pub fn open_with(name: impl AsRef<Path>, options: &ModelOptions) -> Result<Self> {
        let name = name.as_ref();
        let text = name.to_str().ok_or_else(|| Error::Input(format!("{} is not UTF-8", name.display())))?;
        Ok(Self { checkpoint: ftgen_checkpoint::Model::open(text, options)? })
    }

    /// A model of geometry (hidden, intermediate, experts, top-k) from tensors that an engine has already read. Its
    /// layers are those that the tensors' names mention. The options must name the activation.
    ///
    /// ```
    /// use ftgen_runtime::{MemoryTensor, Model, ModelOptions};
    ///
    /// let mut options = ModelOptions::default();
    /// options.activation = Some("silu".into());
    /// let tensors = vec![
    ///     MemoryTensor::new("layers.3.experts.gate_up_proj", "bf16", &[8, 2 * 32, 64], vec![0; 8 * 64 * 64 * 2]),
    ///     MemoryTensor::new("layers.3.experts.down_proj", "q8_0", &[8, 64, 32], vec![0; 8 * 64 * 34]),
    /// ];
    /// let model = Model::from_tensors([64, 32, 8, 2], tensors, &options)?;
    /// assert_eq!(model.layers()[0].format, "bf16+bf16+q8_0");
    /// # Ok::<(), ftgen_runtime::Error>(())
    /// ```
    pub fn from_tensors(geometry: [usize; 4], tensors: Vec<MemoryTensor>, options: &ModelOptions) -> Result<Self> {
        Ok(Self { checkpoint: ftgen_checkpoint::Model::from_tensors(geometry, tensors, options)? })
    }

    /// In rising order of their numbers; never empty.
    pub fn layers(&self) -> Vec<Layer> {
        self.checkpoint.layers().iter().map(|layer| Layer::new(layer.number, &layer.spec)).collect()
    }

    /// The layers that the options name.
    #[doc(hidden)]
    pub fn chosen_layers(&self, options: &Options) -> Result<Vec<&ftgen_checkpoint::Layer>> {
        let Some(numbers) = &options.layers else { return Ok(self.checkpoint.layers().iter().collect()) };
        if numbers.is_empty() {
            return Err(Error::Input("the list of layers is empty".into()));
        }
        let numbers = std::collections::BTreeSet::from_iter(numbers);
        numbers.into_iter().map(|&number| Ok(self.checkpoint.layer(number)?)).collect()
    }
}
