//! Sorts a checkpoint's tensors into layers, works out each layer's spec, and packs its experts.

use std::collections::BTreeMap;
use std::sync::Arc;

use ftgen_formats::{Activation, LayerSpec, MatrixSpec, Projection, RecordLayout};

use crate::container::{Container, Matrix};
use crate::error::{error, require};
use crate::family::Family;
use crate::file::Data;
use crate::quantization::Quantization;
use crate::reader::Reader;
use crate::tensor::{Holds, Place, Tensor, split_layer};
use crate::{CheckpointError, Layer, Result};

/// What a configuration says of a layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    pub hidden: usize,
    /// `None` leaves it to the tensors' shapes.
    pub intermediate: Option<usize>,
    pub experts: Option<usize>,
    pub top_k: usize,
    pub activation: Activation,
    pub weight_on_input: bool,
    pub expectation: Expectation,
}

/// Whether a layer has experts. Where tensors are present, it has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expectation {
    Dense,
    /// By rules that may not be this architecture's.
    Likely,
    Experts,
}

impl Outline {
    /// With matrices in these formats.
    pub fn spec(&self, (gate, up, down): (Option<MatrixSpec>, MatrixSpec, MatrixSpec)) -> LayerSpec {
        let Self { hidden, top_k, activation, weight_on_input, .. } = *self;
        let (intermediate, experts) = (self.intermediate.unwrap_or(0), self.experts.unwrap_or(0));
        LayerSpec { hidden, intermediate, experts, top_k, activation, weight_on_input, gate, up, down }
    }
}

/// Each stored matrix's tensors by suffix, under what it holds and whose it is.
type Matrices = BTreeMap<(Holds, Option<usize>), Vec<(String, Tensor)>>;

/// The routed experts' tensors, by layer.
pub(crate) struct ExpertTensors(BTreeMap<usize, Matrices>);

impl ExpertTensors {
    /// Layers from `layers` up are draft layers, and no part of the main stack.
    pub fn sort(tensors: impl IntoIterator<Item = Tensor>, layers: usize) -> Result<Self> {
        let mut sorted = BTreeMap::<_, Matrices>::new();
        for tensor in tensors {
            let Some((layer, name)) = split_layer(&tensor.name).filter(|(layer, _)| *layer < layers) else { continue };
            let place = Place::of(name).map_err(|error| error.within(format_args!("the tensor {:?}", tensor.name)))?;
            let Some(Place { expert, holds, suffix }) = place else { continue };
            require!(!tensor.shape.contains(&0), Malformed, "the tensor {:?} is empty", tensor.name);
            let siblings = sorted.entry(layer).or_default().entry((holds, expert)).or_default();
            if let Some((_, twin)) = siblings.iter().find(|(other, _)| other == suffix) {
                return Err(error!(
                    Malformed,
                    "the tensors {:?} and {:?} claim the same place", twin.name, tensor.name
                ));
            }
            siblings.push((suffix.to_owned(), tensor));
        }
        sorted.values_mut().flat_map(Matrices::values_mut).for_each(|siblings| siblings.sort_by(|a, b| a.0.cmp(&b.0)));
        Ok(Self(sorted))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether some matrix has more than its weights and its bias.
    pub fn are_quantized(&self) -> bool {
        let mut tensors = self.0.values().flat_map(Matrices::values).flatten();
        tensors.any(|(suffix, _)| suffix != "weight" && suffix != "bias")
    }

    pub fn plan(
        mut self,
        outlines: &[Outline],
        family: &Family,
        quantization: Quantization,
    ) -> Result<Vec<(Layer, Plan)>> {
        let (quantization, mut plans) = (Arc::new(quantization), Vec::new());
        for (number, outline) in outlines.iter().enumerate() {
            let Some(matrices) = self.0.remove(&number) else {
                let needed = outline.expectation == Expectation::Experts;
                require!(
                    !needed,
                    NotFound,
                    "layer {number} should have experts, but their tensors are missing from every shard"
                );
                continue;
            };
            let Family { transposed, interleaved, .. } = *family;
            let mut plan = Plan { matrices, quantization: quantization.clone(), transposed, interleaved };
            let spec = plan.settle(*outline).map_err(|error| error.within(format_args!("layer {number}")))?;
            plans.push((Layer { number, spec }, plan));
        }
        Ok(plans)
    }
}

/// How to read one layer.
pub(crate) struct Plan {
    matrices: Matrices,
    quantization: Arc<Quantization>,
    transposed: bool,
    interleaved: bool,
}

impl Plan {
    /// Finds the geometry, the orientation and the formats.
    fn settle(&mut self, mut outline: Outline) -> Result<LayerSpec> {
        let down = self.matrices.range((Holds::Down, None)..(Holds::GateAndUp, None)).next_back();
        let (&(_, last_expert), tensors) =
            down.ok_or_else(|| error!(NotFound, "the down matrices' tensors are missing"))?;
        let (_, weights) = tensors.iter().max_by_key(|(_, tensor)| tensor.shape.len()).expect("a matrix has a tensor");
        let stored_experts = last_expert.map_or(weights.shape.first().copied(), |last| last.checked_add(1));
        outline.intermediate = outline.intermediate.or(weights.shape.last().copied());
        outline.experts = outline.experts.or(stored_experts);

        // Bounds every size before any is computed with.
        let smallest = MatrixSpec::named("q1_0")?;
        let geometry =
            outline.spec((outline.activation.is_gated().then(|| smallest.clone()), smallest.clone(), smallest));
        geometry.validate()?;
        self.refuse_strays(&geometry)?;
        self.formats(&geometry).or_else(|error| {
            self.transposed = !self.transposed;
            self.formats(&geometry).map_err(|_| error)
        })
    }

    /// Tensors that no expert would read mean that the configuration is another model's.
    fn refuse_strays(&self, geometry: &LayerSpec) -> Result<()> {
        for (&(holds, expert), tensors) in &self.matrices {
            let (name, experts) = (&tensors[0].1.name, geometry.experts);
            require!(
                expert < Some(experts),
                Malformed,
                "the model has {experts} experts, but also the tensor {name:?}"
            );
            let is_gate = matches!(holds, Holds::Gate | Holds::GateAndUp);
            let activation = geometry.activation.name();
            require!(!is_gate || geometry.gate.is_some(), Malformed, "{activation} has no gate, but there is {name:?}");
            let projection = if holds == Holds::Down { Projection::Down } else { Projection::Up };
            let others =
                spellings(if holds == Holds::Gate { Projection::Gate } else { projection }, expert.unwrap_or(0));
            let mut present = others.filter_map(|key| self.matrices.get(&key));
            if let (Some(first), Some(second)) = (present.next(), present.next()) {
                let names = [&first[0].1.name, &second[0].1.name];
                return Err(error!(Malformed, "the tensors {names:?} spell one matrix in two ways"));
            }
        }
        Ok(())
    }

    fn formats(&self, geometry: &LayerSpec) -> Result<LayerSpec> {
        let format = |projection| {
            let first = self.matrix(geometry, projection, 0)?;
            for expert in 1..geometry.experts {
                let other = self.matrix(geometry, projection, expert)?;
                require!(
                    other.spec == first.spec,
                    Unsupported,
                    "{:?} ({}) and {:?} ({}) are not quantized alike; the experts of a layer must share their formats",
                    first.codes.tensor.name,
                    first.spec.format.name,
                    other.codes.tensor.name,
                    other.spec.format.name
                );
            }
            Ok(first.spec)
        };
        let gate = geometry.gate.as_ref().map(|_| format(Projection::Gate)).transpose()?;
        Ok(LayerSpec { gate, up: format(Projection::Up)?, down: format(Projection::Down)?, ..geometry.clone() })
    }

    fn matrix(&self, spec: &LayerSpec, projection: Projection, expert: usize) -> Result<Matrix<'_>> {
        let found = spellings(projection, expert).find_map(|key| self.matrices.get_key_value(&key));
        let (&(holds, own), tensors) = found.ok_or_else(|| self.missing(projection, expert))?;
        let (rows, columns) = spec.shape(projection);
        let half = (holds == Holds::GateAndUp).then_some(projection as usize);
        let container = Container {
            tensors,
            rows: if half.is_some() { 2 * rows } else { rows },
            columns,
            stack: own.is_none().then_some((expert, spec.experts)),
            half,
            interleaved: self.interleaved,
            transposed: self.transposed && own.is_none(),
            quantization: &self.quantization,
        };
        container.resolve()
    }

    fn missing(&self, projection: Projection, expert: usize) -> CheckpointError {
        let neighbour = self.matrices.iter().max_by_key(|((_, own), _)| *own == Some(expert));
        let neighbour = neighbour.map_or("", |(_, tensors)| &tensors[0].1.name);
        error!(
            NotFound,
            "a tensor is missing: expert {expert} has no {} matrix beside {neighbour:?}",
            projection.name()
        )
    }

    /// With repeats.
    pub fn files(&self) -> impl Iterator<Item = &Arc<dyn Data>> {
        self.matrices.values().flatten().map(|(_, tensor)| &tensor.file)
    }

    pub fn pack(&self, spec: &LayerSpec, layout: &RecordLayout, expert: usize, record: &mut [u8]) -> Result<()> {
        let mut reader = Reader::new(layout, record);
        layout.packing_order().try_for_each(|(projection, _)| {
            let matrix = self.matrix(spec, projection, expert)?;
            let name = &matrix.codes.tensor.name;
            reader.pack(projection, &matrix).map_err(|error| error.within(format_args!("expert {expert} of {name:?}")))
        })
    }
}

/// The keys under which an expert's projection may be stored.
fn spellings(projection: Projection, expert: usize) -> impl Iterator<Item = (Holds, Option<usize>)> {
    let merged = (projection != Projection::Down).then_some(Holds::GateAndUp);
    [projection.into()].into_iter().chain(merged).flat_map(move |holds| [(holds, Some(expert)), (holds, None)])
}
