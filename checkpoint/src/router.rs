//! A layer's router. The engine routes; ftgen only guesses with it, so one that cannot be read is simply absent.

use std::collections::BTreeMap;

use ftgen_formats::{Float, LayerSpec};

use crate::error::require;
use crate::names::split_layer;
use crate::tensor::{Kind, Tensor};
use crate::{MemoryTensor, Result};

/// What a router has. The experts with the highest `sigmoid(weights * x + bias) + selection_bias` are chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct Router {
    /// The bits of bf16 values: `[experts, hidden]`.
    pub weights: Vec<u16>,
    /// For each expert, or empty; so too the next.
    pub bias: Vec<f32>,
    pub selection_bias: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Weights,
    Bias,
    SelectionBias,
}

/// How the names end, after the name of the layer's expert block if it has one.
const NAMES: &[(&str, Part)] = &[
    ("ffn_gate_inp.weight", Part::Weights),
    ("ffn_gate_inp.bias", Part::Bias),
    ("exp_probs_b.bias", Part::SelectionBias),
    ("gate.weight", Part::Weights),
    ("router.weight", Part::Weights),
    ("router.layer.weight", Part::Weights),
    ("router.gate.weight", Part::Weights),
    ("router.bias", Part::Bias),
    // DeepSeek's own files use this name.
    ("gate.bias", Part::SelectionBias),
    ("gate.e_score_correction_bias", Part::SelectionBias),
    ("gate.expert_bias", Part::SelectionBias),
    ("e_score_correction_bias", Part::SelectionBias),
    ("experts.e_score_correction_bias", Part::SelectionBias),
    ("expert_bias", Part::SelectionBias),
    ("router_bias", Part::SelectionBias),
];

fn part_of(name: &str) -> Option<(usize, Part)> {
    let (layer, rest) = split_layer(name)?;
    let in_block = rest.split_once('.').filter(|(block, _)| !block.contains("attn")).map(|(_, rest)| rest);
    NAMES.iter().find(|(own, _)| *own == rest || Some(*own) == in_block).map(|&(_, part)| (layer, part))
}

/// The tensors of a model's routers, unread.
#[derive(Default)]
pub(crate) struct Routers(BTreeMap<(usize, Part), Tensor>);

impl Routers {
    pub fn want(name: &str) -> bool {
        part_of(name).is_some()
    }

    /// Keeps the tensor if it is a router's.
    pub fn note(&mut self, tensor: &Tensor) {
        self.0.extend(part_of(&tensor.name).map(|part| (part, tensor.clone())));
    }

    pub fn read(&self, number: usize, spec: &LayerSpec) -> Option<Router> {
        let values =
            |part, shape: &[usize]| floats(self.0.get(&(number, part)).filter(|tensor| tensor.shape == shape)?);
        let weights = values(Part::Weights, &[spec.experts, spec.hidden])?;
        let [bias, selection_bias] =
            [Part::Bias, Part::SelectionBias].map(|part| values(part, &[spec.experts]).unwrap_or_default());
        Some(Router::new(&weights, bias, selection_bias))
    }
}

fn floats(tensor: &Tensor) -> Option<Vec<f32>> {
    let Kind::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)) = tensor.kind else { return None };
    // A shard that no expert needs is not fetched for a guess.
    let bytes = (tensor.file.missing_bytes() == 0).then(|| tensor.file.read(tensor.offset, tensor.bytes))?.ok()?;
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    Some(bytes.chunks(float.bits() / 8).map(|bytes| float.value(word(bytes))).collect())
}

impl Router {
    pub fn new(weights: &[f32], bias: Vec<f32>, selection_bias: Vec<f32>) -> Self {
        let weights = weights.iter().map(|&weight| half::bf16::from_f32(weight).to_bits()).collect();
        Self { weights, bias, selection_bias }
    }

    /// From tensors that are named as in a checkpoint, under any layer's number. `None` unless they suit the layer.
    pub fn from_tensors(tensors: Vec<MemoryTensor>, spec: &LayerSpec) -> Result<Option<Self>> {
        let mut routers = Routers::default();
        for tensor in tensors {
            routers.note(&tensor.checked()?);
        }
        Ok(routers.0.keys().next().and_then(|&(number, _)| routers.read(number, spec)))
    }

    /// The `count` experts that it chooses for one token, the best first.
    pub fn choose(&self, x: &[f32], count: usize) -> Vec<i32> {
        let score = |(expert, row): (usize, &[u16])| {
            let logit = dot(row, x) + self.bias.get(expert).unwrap_or(&0.0);
            (self.selection_bias.get(expert).map_or(logit, |bias| 1.0 / (1.0 + (-logit).exp()) + bias), expert as i32)
        };
        let mut scores: Vec<_> = self.weights.chunks(x.len()).enumerate().map(score).collect();
        scores.sort_by(|a, b| b.0.total_cmp(&a.0));
        scores.into_iter().take(count).map(|(_, expert)| expert).collect()
    }
}

/// What a packed file's header says of a router. Its weights, and the biases that it has, follow each other as stored here.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct PackedRouter {
    pub layer: usize,
    has_bias: bool,
    has_selection_bias: bool,
    checksum: u32,
}

impl Router {
    pub(crate) fn pack(&self, layer: usize) -> (PackedRouter, Vec<u8>) {
        let biases = self.bias.iter().chain(&self.selection_bias).flat_map(|bias| bias.to_le_bytes());
        let bytes: Vec<_> = self.weights.iter().flat_map(|weight| weight.to_le_bytes()).chain(biases).collect();
        let (has_bias, has_selection_bias) = (!self.bias.is_empty(), !self.selection_bias.is_empty());
        (PackedRouter { layer, has_bias, has_selection_bias, checksum: crc32fast::hash(&bytes) }, bytes)
    }
}

impl PackedRouter {
    pub fn bytes(&self, spec: &LayerSpec) -> usize {
        spec.experts * (2 * spec.hidden + 4 * (usize::from(self.has_bias) + usize::from(self.has_selection_bias)))
    }

    pub fn unpack(&self, bytes: &[u8], spec: &LayerSpec) -> Result<Router> {
        let damaged = "the router is damaged: it does not match its checksum; copy or pack the model again";
        require!(crc32fast::hash(bytes) == self.checksum, Malformed, "{damaged}");
        let (weights, biases) = bytes.split_at(2 * spec.experts * spec.hidden);
        let weights = weights.as_chunks().0.iter().map(|&weight| u16::from_le_bytes(weight)).collect();
        let mut bias: Vec<_> = biases.as_chunks().0.iter().map(|&bias| f32::from_le_bytes(bias)).collect();
        let selection_bias = bias.split_off(if self.has_bias { spec.experts } else { 0 });
        Ok(Router { weights, bias, selection_bias })
    }
}

/// A width is a multiple of the lanes, whose separate sums let the compiler use vectors.
fn dot(row: &[u16], x: &[f32]) -> f32 {
    const LANES: usize = 32;
    let mut sums = [0.0; LANES];
    for (row, x) in row.as_chunks::<LANES>().0.iter().zip(x.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += f32::from_bits(u32::from(row[lane]) << 16) * x[lane];
        }
    }
    sums.iter().sum()
}
