//! A model from its files' tensors. Each tensor of an expert block is used, known to be the engine's, or refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::Config;
use crate::description::{Description, OtherWeights, Provenance};
use crate::error::{error, require};
use crate::file::Data;
use crate::intake::Intake;
use crate::model::no_experts;
use crate::names::{is_the_engine_s, pattern_of, split_layer};
use crate::plan::Plan;
use crate::quantization::Quantization;
use crate::router::Routers;
use crate::tensor::Tensor;
use crate::{CheckpointError, Layer, Model, ModelOptions, Result};

/// What a reader of a container has found.
pub(crate) struct Stored<'a> {
    pub config: &'a Config,
    /// With the main stack's layers declared.
    pub intake: Intake,
    pub tensors: Vec<Tensor>,
    pub shards: Vec<Arc<dyn Data>>,
}

impl Stored<'_> {
    /// `quantization` is read only if some expert has more than weights.
    pub fn open(self, options: &ModelOptions, quantization: impl FnOnce() -> Result<Quantization>) -> Result<Model> {
        let Self { config, mut intake, tensors, shards } = self;
        let mut others = Vec::new();
        for tensor in tensors {
            others.extend(if options.ignores(&tensor.name) { Some(tensor) } else { intake.push(tensor)? });
        }
        let layers = (0..).take_while(|&layer| intake.is_declared(layer)).count();
        if intake.is_empty()
            && let Some(error) = why_no_expert_is_found(config, &others)
        {
            return Err(error);
        }
        let is_quantized = intake.quantized_layers().next().is_some() || config.is_gguf();
        let quantization = Arc::new(if is_quantized { quantization()? } else { Quantization::default() });
        let plans = intake.settle(|_| quantization.clone())?;
        require!(!plans.is_empty(), NotFound, "the model declares experts, but their tensors are missing");
        let description = Description {
            used: Provenance { keys: config.used_keys(), ..account_for(&plans, &others, options)? },
            other_weights: Some(weigh(&others, layers)),
            kv_cache: config.kv_cache(layers),
        };
        let mut routers = Routers::default();
        others.iter().for_each(|tensor| routers.note(tensor));
        Ok(Model::from_plans(&config.architecture, plans, shards)?.described(description).routed_by(routers))
    }
}

/// `None` leaves it to the layer that should have them.
fn why_no_expert_is_found(config: &Config, others: &[Tensor]) -> Option<CheckpointError> {
    let is_router = |tensor: &Tensor| tensor.name.ends_with(".ffn_gate_inp.weight");
    if !config.declares_experts() && !others.iter().any(is_router) {
        return Some(no_experts(&config.architecture));
    }
    let is_likely = |tensor: &&Tensor| {
        let is_named = ["expert", "exps", "moe", "switch"].iter().any(|part| tensor.name.contains(part));
        (is_named || tensor.shape.len() == 3)
            && !["shared", "mtp", "vis", "conv"].iter().any(|part| tensor.name.contains(part))
    };
    let largest = others.iter().filter(is_likely).max_by_key(|tensor| tensor.bytes)?;
    Some(error!(
        Unsupported,
        "ftgen does not know this model's names for its experts' tensors, such as {:?}", largest.name
    ))
}

fn account_for(plans: &[(Layer, Plan)], others: &[Tensor], options: &ModelOptions) -> Result<Provenance> {
    let mut provenance = Provenance::default();
    let mut expert_s_names = BTreeMap::new();
    for (layer, plan) in plans {
        let first_expert = plan.matrices.iter().filter(|((_, expert), _)| expert.is_none_or(|expert| expert == 0));
        for (suffix, tensor) in first_expert.flat_map(|(_, tensors)| tensors) {
            let list = if crate::container::is_ignored(suffix) {
                &mut provenance.left_to_the_engine
            } else {
                &mut provenance.tensors
            };
            list.insert(pattern_of(&tensor.name));
            expert_s_names.entry(layer.number).or_insert(split_layer(&tensor.name).expect("it was placed by this").1);
        }
    }
    for Tensor { name, .. } in others {
        let in_block = |(layer, rest)| is_the_engine_s(rest, expert_s_names.get(&layer)?);
        let Some(is_known) = split_layer(name).and_then(in_block) else { continue };
        require!(
            is_known || options.ignores(name),
            Unsupported,
            "the tensor {name:?} is in an expert block, and ftgen does not know its part there. If it does not change the \
             routed experts, name {:?} in the option `ignore`",
            pattern_of(name)
        );
        provenance.left_to_the_engine.insert(pattern_of(name));
    }
    Ok(provenance)
}

fn weigh(others: &[Tensor], layers: usize) -> OtherWeights {
    let bytes = |keep: &dyn Fn(&str) -> bool| {
        others.iter().filter(|tensor| keep(&tensor.name)).map(|tensor| tensor.bytes as u64).sum::<u64>()
    };
    let in_layers = bytes(&|name| split_layer(name).is_some_and(|(layer, _)| layer < layers));
    let head = bytes(&|name| name.contains("lm_head") || name == "output.weight");
    // Without a head of its own, the model multiplies by its embeddings.
    let head = if head > 0 {
        head
    } else {
        bytes(&|name| name.ends_with("embed_tokens.weight") || name == "token_embd.weight")
    };
    OtherWeights { bytes: bytes(&|_| true), bytes_per_token: in_layers + head }
}
