//! Works out a layer's spec from its tensors, and packs its experts.

use std::collections::BTreeMap;
use std::sync::Arc;

use ftgen_formats::{Activation, LayerSpec, MatrixSpec, Projection, RecordLayout};

use crate::container::{Container, Matrix};
use crate::error::{error, require};
use crate::file::Data;
use crate::quantization::Quantization;
use crate::reader::Reader;
use crate::tensor::{Holds, Tensor, sibling_name};
use crate::{CheckpointError, Result};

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
    /// The layer in the smallest format. It bounds every size before any is computed with.
    pub fn geometry(&self) -> Result<LayerSpec> {
        let smallest = MatrixSpec::named("q1_0")?;
        let geometry = self.spec((self.activation.is_gated().then(|| smallest.clone()), smallest.clone(), smallest));
        geometry.validate()?;
        Ok(geometry)
    }

    /// With matrices in these formats.
    pub fn spec(&self, (gate, up, down): (Option<MatrixSpec>, MatrixSpec, MatrixSpec)) -> LayerSpec {
        let Self { hidden, top_k, activation, weight_on_input, .. } = *self;
        let (intermediate, experts) = (self.intermediate.unwrap_or(0), self.experts.unwrap_or(0));
        LayerSpec { hidden, intermediate, experts, top_k, activation, weight_on_input, gate, up, down }
    }
}

/// Each stored matrix's tensors by suffix, under what it holds and whose it is.
pub(crate) type Matrices = BTreeMap<(Holds, Option<usize>), Vec<(String, Tensor)>>;

/// How to read one layer.
pub(crate) struct Plan {
    pub matrices: Matrices,
    pub quantization: Arc<Quantization>,
    pub transposed: bool,
    pub interleaved: bool,
}

impl Plan {
    /// Finds the geometry, the orientation and the formats.
    pub fn settle(&mut self, mut outline: Outline) -> Result<LayerSpec> {
        let down = self.matrices.range((Holds::Down, None)..(Holds::GateAndUp, None)).next_back();
        let (&(_, last_expert), tensors) = down.ok_or_else(|| self.missing(Projection::Down, 0))?;
        let (_, weights) = tensors.iter().max_by_key(|(_, tensor)| tensor.shape.len()).expect("a matrix has a tensor");
        let stored_experts = last_expert.map_or(weights.shape.first().copied(), |last| last.checked_add(1));
        outline.intermediate = outline.intermediate.or(weights.shape.last().copied());
        outline.experts = outline.experts.or(stored_experts);

        let geometry = outline.geometry()?;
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
        let likeness = |&(holds, own): &(Holds, Option<usize>)| (own == Some(expert), holds == projection.into());
        let (&(_, own), tensors) =
            self.matrices.iter().max_by_key(|(key, _)| likeness(key)).expect("a layer has a tensor");
        let (_, neighbour) = tensors.iter().max_by_key(|(_, tensor)| tensor.bytes).expect("a matrix has a tensor");
        let name = sibling_name(&neighbour.name, own.map(|own| (own, expert)), projection);
        error!(
            NotFound,
            "a tensor is missing: expert {expert} has no {} matrix beside {:?}; it would be {name:?}",
            projection.name(),
            neighbour.name
        )
    }

    /// Tells the tensors that an expert's share of them will not be read again.
    pub fn release(&self, expert: usize, experts: usize) {
        let keys = Holds::ALL.into_iter().flat_map(|holds| [(holds, Some(expert)), (holds, None)]);
        for (&(_, own), tensors) in keys.filter_map(|key| self.matrices.get_key_value(&key)) {
            for (_, tensor) in tensors {
                let share = tensor.bytes / experts;
                match own {
                    Some(_) => tensor.file.release(0..tensor.bytes),
                    None if tensor.shape.first() == Some(&experts) => {
                        tensor.file.release(expert * share..(expert + 1) * share)
                    }
                    None => {}
                }
            }
        }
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
