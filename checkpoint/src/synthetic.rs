//! Models that have a geometry and no weights.

use crate::model::Weights;
use crate::plan::Outline;
use crate::{Layer, Model, ModelOptions, Result};

/// Layers of these outlines, with synthetic weights in the user's format or else the default.
pub(crate) fn synthetic(
    architecture: &str,
    outlines: impl Iterator<Item = (usize, Outline)>,
    (default_format, biased): (&str, bool),
    options: &ModelOptions,
) -> Result<Model> {
    let layer = |(number, outline): (usize, Outline)| {
        let (mut gate, mut up, mut down) = options.matrices(default_format, outline.activation.is_gated())?;
        gate.iter_mut().chain([&mut up, &mut down]).for_each(|matrix| matrix.bias = biased);
        Ok(Layer { number, spec: outline.spec((gate, up, down)) })
    };
    Model::new(architecture, outlines.map(layer).collect::<Result<_>>()?, Weights::Synthetic { seed: 0 })
}
