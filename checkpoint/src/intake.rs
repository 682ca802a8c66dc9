//! The one door for weights, from files or from an engine: layers are declared, tensors come in any order, and each
//! layer's formats then follow from its tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{error, require};
use crate::family::Family;
use crate::plan::{Expectation, Matrices, Outline, Plan};
use crate::quantization::Quantization;
use crate::tensor::{Place, Tensor, split_layer};
use crate::{Layer, Result};

/// What is known of a layer before its tensors come.
#[derive(Clone, Copy)]
pub(crate) struct Declaration {
    pub outline: Outline,
    /// As in [`Family`].
    pub transposed: bool,
    pub interleaved: bool,
}

#[derive(Default)]
pub(crate) struct Intake(BTreeMap<usize, (Declaration, Matrices)>);

impl Intake {
    /// With layers 0, 1, ... of one family.
    pub fn of(outlines: impl IntoIterator<Item = Outline>, &Family { transposed, interleaved, .. }: &Family) -> Self {
        let layer = |outline| (Declaration { outline, transposed, interleaved }, Matrices::new());
        Self(outlines.into_iter().map(layer).enumerate().collect())
    }

    pub fn declare(&mut self, number: usize, declaration: Declaration) {
        self.0.insert(number, (declaration, Matrices::new()));
    }

    pub fn is_declared(&self, number: usize) -> bool {
        self.0.contains_key(&number)
    }

    /// Forgets the other layers.
    pub fn keep(&mut self, numbers: &[usize]) {
        self.0.retain(|number, _| numbers.contains(number));
    }

    /// The layer and the place of a tensor, if it belongs to the routed experts of a declared layer.
    pub fn place_of<'a>(&self, name: &'a str) -> Result<Option<(usize, Place<'a>)>> {
        let Some((layer, rest)) = split_layer(name).filter(|(layer, _)| self.is_declared(*layer)) else {
            return Ok(None);
        };
        let place = Place::of(rest).map_err(|error| error.within(format_args!("the tensor {name:?}")))?;
        Ok(place.map(|place| (layer, place)))
    }

    /// Keeps the tensor if it has a place.
    pub fn push(&mut self, tensor: Tensor) -> Result<()> {
        let Some((layer, Place { expert, holds, suffix })) = self.place_of(&tensor.name)? else { return Ok(()) };
        require!(!tensor.shape.contains(&0), Malformed, "the tensor {:?} is empty", tensor.name);
        let (_, matrices) = self.0.get_mut(&layer).expect("a declared layer");
        let siblings = matrices.entry((holds, expert)).or_default();
        match siblings.binary_search_by(|(other, _)| other.as_str().cmp(suffix)) {
            Ok(twin) if siblings[twin].1.name == tensor.name => {
                Err(error!(Malformed, "the tensor {:?} is repeated: two claim the same place", tensor.name))
            }
            Ok(twin) => Err(error!(
                Malformed,
                "the tensors {:?} and {:?} claim the same place", siblings[twin].1.name, tensor.name
            )),
            Err(place) => {
                siblings.insert(place, (suffix.to_owned(), tensor));
                Ok(())
            }
        }
    }

    pub fn push_all(&mut self, tensors: impl IntoIterator<Item = Tensor>) -> Result<()> {
        tensors.into_iter().try_for_each(|tensor| self.push(tensor))
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|(_, matrices)| matrices.is_empty())
    }

    /// The layers in which some matrix has more than its weights and its bias.
    pub fn quantized_layers(&self) -> impl Iterator<Item = usize> {
        let is_quantized =
            |matrices: &Matrices| matrices.values().flatten().any(|(suffix, _)| suffix != "weight" && suffix != "bias");
        self.0.iter().filter(move |(_, (_, matrices))| is_quantized(matrices)).map(|(number, _)| *number)
    }

    /// Works out each layer that has tensors, given its quantization.
    pub fn settle(self, quantization: impl Fn(usize) -> Arc<Quantization>) -> Result<Vec<(Layer, Plan)>> {
        let mut plans = Vec::new();
        for (number, (Declaration { outline, transposed, interleaved }, matrices)) in self.0 {
            if matrices.is_empty() {
                let needed = outline.expectation == Expectation::Experts;
                require!(!needed, NotFound, "layer {number} should have experts, but their tensors are missing");
                continue;
            }
            let mut plan = Plan { matrices, quantization: quantization(number), transposed, interleaved };
            let spec = plan.settle(outline).map_err(|error| error.within(format_args!("layer {number}")))?;
            plans.push((Layer { number, spec }, plan));
        }
        Ok(plans)
    }
}
