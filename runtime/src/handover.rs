//! The door for an engine that has read the weights itself.

use crate::{LayerConfig, MemoryTensor, Model, ModelOptions, Options, Result};

/// Takes a model's expert tensors one at a time, in any order, stacked or by expert, in any container that ftgen reads.
/// From the first tensor to the loaded instance, it holds little more than one copy of them.
///
/// ```
/// use ftgen_runtime::{Handover, LayerConfig};
///
/// let mut handover = Handover::new();
/// handover.declare(3, &LayerConfig::new(64, 32, 8, 2))?;
/// handover.push("layers.3.experts.down_proj", "q8_0", &[8, 64, 32], &vec![0; 8 * 64 * 34])?;
/// handover.push("layers.3.experts.gate_up_proj", "bf16", &[8, 2 * 32, 64], &vec![0; 8 * 64 * 64 * 2])?;
/// let model = handover.finish()?;
/// assert_eq!(model.layers()[0].format, "bf16+bf16+q8_0");
/// # Ok::<(), ftgen_runtime::Error>(())
/// ```
#[derive(Default)]
pub struct Handover(ftgen_checkpoint::Handover);

impl Handover {
    /// Without layers. [`Handover::declare`] adds them.
    pub fn new() -> Self {
        Self::default()
    }

    /// With the layers that the text of a `config.json` describes, or those of them that [`Options::layers`] lists.
    pub fn from_config(config: &str, model_options: &ModelOptions, options: &Options) -> Result<Self> {
        Ok(Self(ftgen_checkpoint::Handover::from_config(config, model_options, options.layers.as_deref())?))
    }

    /// Adds a layer, before its tensors. `number` is the one in their names.
    pub fn declare(&mut self, number: usize, layer: &LayerConfig) -> Result<()> {
        Ok(self.0.declare(number, layer)?)
    }

    /// Whether a tensor of this name belongs to a router. The engine still needs it; if it is pushed too, ftgen uses it
    /// to look ahead.
    pub fn is_router(&self, name: &str) -> bool {
        self.0.is_router(name)
    }

    /// Whether a tensor of this name is of the routed experts, so that the engine need not load it.
    pub fn wants(&self, name: &str) -> Result<bool> {
        Ok(self.0.wants(name)?)
    }

    /// Copies a tensor, so that the caller may free it. The arguments are those of [`MemoryTensor::new`]. After an
    /// error, the hand-over is as it was.
    pub fn push(&mut self, name: &str, kind: &str, shape: &[usize], bytes: &[u8]) -> Result<()> {
        Ok(self.0.push_copy(name, kind, shape, bytes)?)
    }

    /// Takes a tensor without copying it.
    pub fn push_tensor(&mut self, tensor: MemoryTensor) -> Result<()> {
        Ok(self.0.push(tensor)?)
    }

    /// Checks that no tensor is missing. Loading the model uses the copies up, so it can be loaded once.
    pub fn finish(self) -> Result<Model> {
        Ok(Model { checkpoint: self.0.finish()? })
    }
}
