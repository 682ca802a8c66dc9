//! A PEFT LoRA adapter, merged into the experts as they are packed.

use std::collections::BTreeMap;
use std::path::Path;

use ftgen_core::disk::folder_of;
use ftgen_formats::{Factor, LayerSpec, LowRank, Projection, Rows};
use serde_json::Value;

use crate::error::{error, require};
use crate::family::{Family, UNKNOWN};
use crate::file::{Folder, LocalFolder};
use crate::json::{self, Object};
use crate::model::Weights;
use crate::names::{Holds, Place, pattern_of, split_holder, split_layer};
use crate::plan::spellings;
use crate::tensor::{Kind, Tensor};
use crate::{Model, ModelOptions, Result, safetensors};

const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// With any of these, the update is more than a scaled product.
const VARIANTS: [&str; 9] = [
    "use_dora",
    "lora_bias",
    "alora_invocation_tokens",
    "use_qalora",
    "layer_replication",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "fan_in_fan_out",
];
/// The others change the base weights too.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// A layer's updates, under the keys of its matrices.
#[derive(Default)]
pub(crate) struct Updates(BTreeMap<(Holds, Option<usize>), Update>);

/// For `n` experts, A is `[n, rank, inputs]` and B is `[outputs, rank, n]`, each with two of its axes joined.
struct Update {
    a: Tensor,
    b: Tensor,
    rank: usize,
    scale: f32,
    /// A has the outputs, and B the inputs.
    swapped: bool,
    interleaved: bool,
}

impl Updates {
    pub fn of(&self, spec: &LayerSpec, projection: Projection, expert: usize) -> Result<Option<LowRank>> {
        let Some((&(holds, own), update)) = spellings(projection, expert).find_map(|key| self.0.get_key_value(&key))
        else {
            return Ok(None);
        };
        let (Update { rank, scale, swapped, .. }, (rows, columns)) = (update, spec.shape(projection));
        let (index, count) = if own.is_some() { (0, 1) } else { (expert, spec.experts) };
        let (a_width, b_height) = (update.a.shape[1], update.b.shape[0]);
        let a = floats(&update.a, index * rank * a_width, 1, rank * a_width)?;
        let b = floats(&update.b, index, count, b_height * rank)?;
        let (from_a, from_b) =
            (|place: usize, k: usize| a[k * a_width + place], |place: usize, k: usize| b[place * rank + k]);
        let own_rows = if holds == Holds::GateAndUp {
            Rows::of_half(projection as usize, 2 * rows, update.interleaved)
        } else {
            Rows::ALL
        };
        let left =
            |row, k| scale * if *swapped { from_a(own_rows.stored(row), k) } else { from_b(own_rows.stored(row), k) };
        let right = |k, column| if *swapped { from_b(column, k) } else { from_a(column, k) };
        Ok(Some(LowRank {
            rank: *rank,
            left: (0..rows * rank).map(|place| left(place / rank, place % rank)).collect(),
            right: (0..rank * columns).map(|place| right(place / columns, place % columns)).collect(),
        }))
    }
}

/// `count` values, `step` apart.
fn floats(tensor: &Tensor, first: usize, step: usize, count: usize) -> Result<Vec<f32>> {
    let Kind::Float(float) = tensor.kind else {
        return Err(error!(Unsupported, "the tensor {:?} has {}", tensor.name, tensor.kind));
    };
    let size = float.bits() / 8;
    let bytes = tensor.file.read(tensor.offset + (first * size) as u64, ((count - 1) * step + 1) * size)?;
    let value = |bytes: &[u8]| float.value(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)));
    Ok(bytes.chunks_exact(size).step_by(step).map(value).collect())
}

/// The adapter's tensors that belong to routed experts, without their prefix.
fn expert_tensors(folder: &dyn Folder) -> Result<Vec<Tensor>> {
    let absent = || error!(NotFound, "the adapter has no {WEIGHTS}; save it with safe_serialization=True");
    let mut tensors =
        safetensors::read_header(&folder.find(WEIGHTS)?.ok_or_else(absent)?).map_err(|error| error.within(WEIGHTS))?;
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.trim_start_matches(PREFIX).to_owned());
    tensors.retain(|tensor| split_layer(&tensor.name).is_some_and(|(_, rest)| !matches!(Place::of(rest), Ok(None))));
    Ok(tensors)
}

/// transformers applies an adapter that lies beside the model, and other engines do not.
pub(crate) fn refuse_one_in(folder: &dyn Folder) -> Result<()> {
    let is_harmless = folder.find(CONFIG)?.is_none() || expert_tensors(folder).is_ok_and(|tensors| tensors.is_empty());
    require!(
        is_harmless,
        BadOptions,
        "its folder has an adapter that changes the experts; set the option `adapter` to that folder to merge it, or to none"
    );
    Ok(())
}

impl Model {
    pub(crate) fn with_adapter(mut self, options: &ModelOptions) -> Result<Self> {
        match options.adapter.as_deref().filter(|path| *path != Path::new("none")) {
            None => Ok(self),
            Some(path) => self
                .merge(path)
                .map(|()| self)
                .map_err(|error| error.within(format_args!("the adapter {}", path.display()))),
        }
    }

    fn merge(&mut self, path: &Path) -> Result<()> {
        let folder = LocalFolder(if path.is_file() { folder_of(path) } else { path }.to_owned());
        let config = json::find(&folder, CONFIG)?.ok_or_else(|| error!(NotFound, "there is no {CONFIG}"))?;
        let mut tensors: BTreeMap<_, _> =
            expert_tensors(&folder)?.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        self.sources.extend([CONFIG, WEIGHTS].map(|name| folder.0.join(name)));
        let family = Family::of_model_type(self.architecture()).or(Family::of_gguf_name(self.architecture()));
        let reader = Reader { config: &config, family: family.unwrap_or(&UNKNOWN) };
        while let Some((name, a)) = tensors.pop_first() {
            reader.refuse_variants()?;
            let strange = || error!(Unsupported, "the tensor {name:?} is no half of a LoRA pair");
            let module = name.strip_suffix(".lora_A.weight").ok_or_else(strange)?;
            let b = tensors.remove(&format!("{module}.lora_B.weight")).ok_or_else(strange)?;
            self.description.used.tensors.extend([&a, &b].map(|tensor| pattern_of(&tensor.name)));
            let index = self.index_of(split_layer(module).ok_or_else(strange)?.0)?;
            let spec = &self.layers()[index].spec;
            let (key, update) =
                reader.update(module, a, b, spec).map_err(|error| error.within(format_args!("{module:?}")))?;
            let is_plain = spec
                .matrices()
                .all(|(_, matrix)| LowRank::merges_into(&matrix.format) && matrix.factor == Factor::None);
            let remedy = "merge it into the unquantized model with PEFT's merge_and_unload, and quantize that";
            require!(
                is_plain,
                Unsupported,
                "the experts are quantized ({}), so it cannot be merged into them; {remedy}",
                spec.format_name()
            );
            let Weights::Stored { plans, .. } = &mut self.weights else {
                return Err(error!(
                    BadOptions,
                    "it can be merged only into a checkpoint, not into packed or synthetic weights"
                ));
            };
            require!(
                plans[index].updates.0.insert(key, update).is_none(),
                Malformed,
                "{module:?} updates a matrix a second time"
            );
        }
        Ok(())
    }
}

struct Reader<'a> {
    config: &'a Object,
    family: &'a Family,
}

impl Reader<'_> {
    fn refuse_variants(&self) -> Result<()> {
        let kind = self.config.get("peft_type").and_then(Value::as_str).unwrap_or("LORA");
        let remedy = "merge it with PEFT's merge_and_unload";
        require!(kind == "LORA", Unsupported, "it is of the type {kind:?}, not LORA; {remedy}");
        let start =
            self.config.get("init_lora_weights").and_then(Value::as_str).filter(|start| !PLAIN_STARTS.contains(start));
        match VARIANTS.into_iter().find(|key| self.config.get(*key).is_some_and(json::is_set)).or(start) {
            Some(variant) => Err(error!(Unsupported, "ftgen lacks its variant {variant:?}; {remedy}")),
            None => Ok(()),
        }
    }

    /// `module` is one expert's matrix, or the module of all experts. The latter does not name the matrix, so its shapes must.
    fn update(&self, module: &str, a: Tensor, b: Tensor, spec: &LayerSpec) -> Result<((Holds, Option<usize>), Update)> {
        let module = module.replace(".base_layer", "");
        let inner = format!("{}.", split_layer(&module).expect("it was placed by this").1);
        let is_stacked = split_holder(&inner).is_some_and(|(rest, _)| rest.is_empty());
        let (candidates, expert) = match if is_stacked { None } else { Place::of(&inner)? } {
            Some(Place { expert, holds, suffix: "" }) if expert.is_some_and(|expert| expert < spec.experts) => {
                (vec![holds], expert)
            }
            None if is_stacked => {
                (vec![if spec.gate.is_some() { Holds::GateAndUp } else { Holds::Up }, Holds::Down], None)
            }
            _ => return Err(error!(Unsupported, "it is no matrix of this model's experts")),
        };
        let experts = if is_stacked { spec.experts } else { 1 };
        let unfit =
            || error!(Malformed, "its shapes {:?} and {:?} fit none of this model's matrices", a.shape, b.shape);
        let (&[joined, a_width], &[b_height, b_joined]) = (&a.shape[..], &b.shape[..]) else { return Err(unfit()) };
        require!(joined == b_joined && joined > 0 && joined.is_multiple_of(experts), Malformed, "{}", unfit());

        let swapped = is_stacked && self.swaps_sides();
        let fits = |holds: &Holds| {
            let (rows, columns) = spec.shape(if *holds == Holds::Down { Projection::Down } else { Projection::Up });
            let shape = (if *holds == Holds::GateAndUp { 2 * rows } else { rows }, columns);
            shape == if swapped { (a_width, b_height) } else { (b_height, a_width) }
        };
        let [holds] = candidates.into_iter().filter(fits).collect::<Vec<_>>()[..] else { return Err(unfit()) };
        let parameter = ["gate_proj", "up_proj", "down_proj", "gate_up_proj"][holds as usize];
        let rank = joined / experts;
        let scale = self.scale(&if is_stacked { format!("{module}.{parameter}") } else { module }, rank)?;
        let interleaved = self.family.arrangement.interleaved == Some("gate_up_proj");
        Ok(((holds, expert), Update { a, b, rank, scale, swapped, interleaved }))
    }

    /// PEFT took a stack's first side for its inputs. Since 0.19 it takes the second, unless the module says that it is
    /// transposed, which Llama-4's does not.
    fn swaps_sides(&self) -> bool {
        let version = self.config.get("peft_version").and_then(Value::as_str).unwrap_or("0.0");
        let version: Vec<u32> = version.split('.').take(2).map_while(|number| number.parse().ok()).collect();
        match (version >= vec![0, 19], self.family.arrangement.transposed.is_some()) {
            (true, _) => self.family.model_types.contains(&"llama4"),
            (false, is_transposed) => !is_transposed,
        }
    }

    fn scale(&self, name: &str, rank: usize) -> Result<f32> {
        let mut alpha = self.config.get("lora_alpha");
        for (pattern, own) in self.config.get("alpha_pattern").and_then(Value::as_object).into_iter().flatten() {
            let regex = regex_lite::Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            if regex.map_err(|cause| error!(Unsupported, "its alpha_pattern {pattern:?}: {cause}"))?.is_match(name) {
                alpha = Some(own);
                break;
            }
        }
        let alpha = alpha.and_then(json::number).filter(|alpha| alpha.is_finite());
        let alpha = alpha.ok_or_else(|| error!(Malformed, "{CONFIG} has no valid lora_alpha"))? as f32;
        Ok(alpha
            / if self.config.get("use_rslora").is_some_and(json::is_set) { (rank as f32).sqrt() } else { rank as f32 })
    }
}
