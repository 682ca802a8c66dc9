//! Works out a layer's spec from its tensors, and packs its experts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ftgen_formats::{Activation, LayerSpec, MatrixSpec, Projection, RecordLayout};

use crate::adapter::Updates;
use crate::container::{Container, Matrix};
use crate::error::{error, require};
use crate::family::Arrangement;
use crate::file::Data;
use crate::names::{Holds, sibling_name};
use crate::quantization::Quantization;
use crate::reader::Reader;
use crate::tensor::Tensor;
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

type Entry<'a> = (&'a (Holds, Option<usize>), &'a Vec<(String, Tensor)>);

/// What of an outline's geometry the tensors may overrule.
#[derive(Clone, Copy)]
pub(crate) struct Freedom {
    pub count: bool,
    pub width: bool,
}

/// How to read one layer.
pub(crate) struct Plan {
    pub matrices: Matrices,
    quantization: Arc<Quantization>,
    transposed: bool,
    interleaved: bool,
    /// An adapter's.
    pub updates: Updates,
}

/// Some quantizers split the weights by expert, and leave the biases stacked or merged as they were.
fn is_loose_bias(tensors: &[(String, Tensor)]) -> bool {
    matches!(tensors, [(suffix, _)] if suffix == "bias")
}

impl Plan {
    pub fn new(matrices: Matrices, quantization: Arc<Quantization>, arrangement: Arrangement) -> Self {
        let has = |stem, biases: bool| {
            matrices
                .values()
                .flatten()
                .any(|(suffix, tensor)| tensor.name.contains(stem) && (biases || suffix != "bias"))
        };
        let transposed = arrangement.transposed.is_some_and(|stem| has(stem, false));
        let interleaved = arrangement.interleaved.is_some_and(|stem| has(stem, true));
        Self { matrices, quantization, transposed, interleaved, updates: Updates::default() }
    }

    /// Finds the geometry, the orientation and the formats.
    pub fn settle(&mut self, mut outline: Outline, freedom: Freedom) -> Result<LayerSpec> {
        let down = self.matrices.range((Holds::Down, None)..(Holds::GateAndUp, None)).next_back();
        let (_, tensors) = down.ok_or_else(|| self.missing(Projection::Down, 0))?;
        let (_, weights) = tensors.iter().max_by_key(|(_, tensor)| tensor.shape.len()).expect("a matrix has a tensor");
        if weights.shape.len() < 2 {
            return Err(self.missing(Projection::Down, 0)); // these are only its scales
        }
        if freedom.count || outline.experts.is_none() {
            let last = self.matrices.keys().filter_map(|(_, expert)| *expert).max();
            let stored = last.map_or(weights.shape.first().copied(), |last| last.checked_add(1));
            if outline.experts.is_some_and(|stated| stored < Some(stated)) {
                outline.top_k = outline.top_k.min(stored.unwrap_or(0));
            }
            outline.experts = stored;
        }
        let mut widths = vec![outline.intermediate.or(weights.shape.last().copied())];
        if freedom.width {
            widths.extend(self.possible_widths().map(Some));
        }
        // Every shape is checked, so at most one width fits. The stated one gives the clearest refusal.
        let first = self.settle_exactly(Outline { intermediate: widths[0], ..outline });
        let mut others =
            widths[1..].iter().map(|&intermediate| self.settle_exactly(Outline { intermediate, ..outline }));
        first.or_else(|error| others.find(Result::is_ok).unwrap_or(Err(error)))
    }

    /// However a container packs the up matrix, one of its tensors has a side with all its rows.
    fn possible_widths(&self) -> impl Iterator<Item = usize> {
        let sides = spellings(Projection::Up, 0).flat_map(|key| {
            let matrices = if key.0 == Holds::GateAndUp { 2 } else { 1 };
            let tensors = self.matrices.get(&key).into_iter().flatten();
            tensors.flat_map(|(_, tensor)| tensor.shape.iter().take(3)).map(move |side| side / matrices)
        });
        sides.collect::<BTreeSet<_>>().into_iter()
    }

    fn settle_exactly(&mut self, outline: Outline) -> Result<LayerSpec> {
        let geometry = outline.geometry()?;
        self.refuse_strays(&geometry)?;
        self.formats(&geometry).or_else(|error| {
            self.transposed = !self.transposed;
            let turned = self.formats(&geometry).map_err(|_| error);
            self.transposed ^= turned.is_err();
            turned
        })
    }

    /// The tensors of an expert's matrix, or its loose bias, in each spelling that is present.
    fn stored(&self, projection: Projection, expert: usize, loose_bias: bool) -> impl Iterator<Item = Entry<'_>> {
        let present = spellings(projection, expert).filter_map(|key| self.matrices.get_key_value(&key));
        present.filter(move |(_, tensors)| is_loose_bias(tensors) == loose_bias)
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
            let projection = Projection::ALL.into_iter().find(|&own| holds == own.into()).unwrap_or(Projection::Up);
            let mut present = self.stored(projection, expert.unwrap_or(0), is_loose_bias(tensors));
            if let (Some((_, first)), Some((_, second))) = (present.next(), present.next()) {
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
        let (rows, columns) = spec.shape(projection);
        let container = |loose_bias| {
            let (&(holds, own), tensors) = self.stored(projection, expert, loose_bias).next()?;
            let half = (holds == Holds::GateAndUp).then_some(projection as usize);
            Some(Container {
                tensors,
                rows: if half.is_some() { 2 * rows } else { rows },
                columns,
                stack: own.is_none().then_some((expert, spec.experts)),
                half,
                interleaved: self.interleaved,
                transposed: self.transposed && own.is_none(),
                quantization: &self.quantization,
            })
        };
        let mut matrix = container(false).ok_or_else(|| self.missing(projection, expert))?.resolve()?;
        container(true).map_or(Ok(()), |loose| loose.add_bias(&mut matrix))?;
        Ok(matrix)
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
            let update = self.updates.of(spec, projection, expert)?;
            reader
                .pack(projection, &matrix, update.as_ref())
                .map_err(|error| error.within(format_args!("expert {expert} of {name:?}")))
        })
    }
}

/// The keys under which an expert's projection may be stored.
pub(crate) fn spellings(projection: Projection, expert: usize) -> impl Iterator<Item = (Holds, Option<usize>)> {
    let merged = (projection != Projection::Down).then_some(Holds::GateAndUp);
    [projection.into()].into_iter().chain(merged).flat_map(move |holds| [(holds, Some(expert)), (holds, None)])
}
