//! The one door for weights, from files or from an engine: layers are declared, tensors come in any order, and each
//! layer's geometry and formats then follow from its tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{error, require};
use crate::family::Arrangement;
use crate::names::{Place, split_layer};
use crate::plan::{Expectation, Freedom, Matrices, Outline, Plan};
use crate::quantization::Quantization;
use crate::tensor::Tensor;
use crate::{Layer, Result};

/// What is known of a layer before its tensors come.
#[derive(Clone, Copy)]
pub(crate) struct Declaration {
    pub outline: Outline,
    pub arrangement: Arrangement,
}

/// The experts' counts and widths that a configuration names anywhere. `None` binds each layer to its outline's.
#[derive(Default)]
pub(crate) struct Stated {
    pub counts: Option<Vec<usize>>,
    pub widths: Option<Vec<usize>>,
}

#[derive(Default)]
pub(crate) struct Intake {
    layers: BTreeMap<usize, (Declaration, Matrices)>,
    pub stated: Stated,
}

impl Intake {
    /// With layers 0, 1, ...
    pub fn of(outlines: impl IntoIterator<Item = Outline>, arrangement: Arrangement) -> Self {
        let layer = |outline| (Declaration { outline, arrangement }, Matrices::new());
        Self { layers: outlines.into_iter().map(layer).enumerate().collect(), stated: Stated::default() }
    }

    pub fn declare(&mut self, number: usize, declaration: Declaration) {
        self.layers.insert(number, (declaration, Matrices::new()));
    }

    pub fn is_declared(&self, number: usize) -> bool {
        self.layers.contains_key(&number)
    }

    /// Forgets the other layers.
    pub fn keep(&mut self, numbers: &[usize]) {
        self.layers.retain(|number, _| numbers.contains(number));
    }

    /// The layer and the place of a tensor, if it belongs to the routed experts of a declared layer.
    pub fn place_of<'a>(&self, name: &'a str) -> Result<Option<(usize, Place<'a>)>> {
        let Some((layer, rest)) = split_layer(name).filter(|(layer, _)| self.is_declared(*layer)) else {
            return Ok(None);
        };
        let place = Place::of(rest).map_err(|error| error.within(format_args!("the tensor {name:?}")))?;
        Ok(place.map(|place| (layer, place)))
    }

    /// Keeps the tensor if it has a place, and otherwise gives it back.
    pub fn push(&mut self, tensor: Tensor) -> Result<Option<Tensor>> {
        let Some((layer, Place { expert, holds, suffix })) = self.place_of(&tensor.name)? else {
            return Ok(Some(tensor));
        };
        require!(!tensor.shape.contains(&0), Malformed, "the tensor {:?} is empty", tensor.name);
        let (_, matrices) = self.layers.get_mut(&layer).expect("a declared layer");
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
                Ok(None)
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.layers.values().all(|(_, matrices)| matrices.is_empty())
    }

    /// The layers in which some matrix has more than its weights and its bias.
    pub fn quantized_layers(&self) -> impl Iterator<Item = usize> {
        let is_quantized =
            |matrices: &Matrices| matrices.values().flatten().any(|(suffix, _)| suffix != "weight" && suffix != "bias");
        self.layers.iter().filter(move |(_, (_, matrices))| is_quantized(matrices)).map(|(number, _)| *number)
    }

    /// Works out each layer that has tensors, given its quantization.
    pub fn settle(self, quantization: impl Fn(usize) -> Arc<Quantization>) -> Result<Vec<(Layer, Plan)>> {
        let Stated { counts, widths } = &self.stated;
        let (mut plans, mut first_outline) = (Vec::new(), None);
        for (number, (Declaration { outline, arrangement }, matrices)) in self.layers {
            if matrices.is_empty() {
                let needed = outline.expectation == Expectation::Experts;
                require!(!needed, NotFound, "layer {number} should have experts, but their tensors are missing");
                continue;
            }
            let mut plan = Plan::new(matrices, quantization(number), arrangement);
            let spec = plan.settle(outline, Freedom { count: counts.is_some(), width: widths.is_some() });
            plans.push((
                Layer { number, spec: spec.map_err(|error| error.within(format_args!("layer {number}")))? },
                plan,
            ));
            first_outline.get_or_insert(outline);
        }

        // Pruning varies the layers. If all are alike, and no key names their size, the configuration is another model's.
        let is_unnamed = |named: &Option<Vec<usize>>, size: fn(&Layer) -> usize| {
            let is_odd = |(layer, _): &(Layer, Plan)| {
                size(layer) == size(&plans[0].0) && named.as_ref().is_some_and(|named| !named.contains(&size(layer)))
            };
            plans.iter().all(is_odd)
        };
        let count = !is_unnamed(counts, |layer| layer.spec.experts);
        let width = !is_unnamed(widths, |layer| layer.spec.intermediate);
        if let Some(((first, plan), outline)) = plans.first_mut().zip(first_outline).filter(|_| !count || !width) {
            let contradiction = plan.settle(outline, Freedom { count, width });
            contradiction.map_err(|error| error.within(format_args!("layer {}", first.number)))?;
        }
        Ok(plans)
    }
}
