//! What an architecture's name implies and its files do not say. A new family is a row.

use ftgen_formats::Activation::{self, GeluTanh, Relu, Relu2, Silu};

use crate::Result;
use crate::error::error;
use crate::options::GPT_OSS;

/// Architectures whose experts are computed and stored alike.
#[derive(Debug)]
pub struct Family {
    pub name: &'static str,
    /// `model_type` in `config.json`, without a final `_text`.
    pub model_types: &'static [&'static str],
    /// `general.architecture` in a GGUF file.
    pub gguf_names: &'static [&'static str],
    /// With its default parameters; or what ftgen lacks to compute it.
    pub math: Result<Activation, &'static str>,
    pub weight_on_input: bool,
    /// Leading layers without experts, where the configuration is silent.
    pub(crate) dense_layers: usize,
    /// In safetensors, stacked experts are `[inputs, outputs]`. Shapes overrule this unless they are square.
    pub(crate) transposed: bool,
    /// In safetensors, a merged matrix alternates gate and up rows.
    pub(crate) interleaved: bool,
    pub(crate) biased: bool,
}

const fn family(
    name: &'static str,
    model_types: &'static [&'static str],
    gguf_names: &'static [&'static str],
    activation: Activation,
) -> Family {
    Family { name, model_types, gguf_names, math: Ok(activation), ..UNKNOWN }
}

/// For an architecture whose activation the user has named.
pub(crate) const UNKNOWN: Family = Family {
    name: "unknown",
    model_types: &[],
    gguf_names: &[],
    math: Err("ftgen does not know its experts' activation"),
    weight_on_input: false,
    dense_layers: 0,
    transposed: false,
    interleaved: false,
    biased: false,
};

const CLAMPED: Activation = Activation::SiluClamped { limit: 10.0 };
const CLAMPED_AFTER: Activation = Activation::SiluClampedAfter { limit: 7.0 };
const SOFT_CAPS: &str = "its activation has tanh soft caps, which ftgen lacks";
const POST_NORM: &str = "it has a norm after each expert, which ftgen lacks";

#[rustfmt::skip]
pub const FAMILIES: &[Family] = &[
    family("Qwen2 MoE", &["qwen2_moe"], &["qwen2moe"], Silu),
    family("Qwen3 MoE, Qwen3-Next", &["qwen3_moe", "qwen3_next"], &["qwen3moe", "qwen3next"], Silu),
    family("Qwen3-VL MoE", &["qwen3_vl_moe"], &["qwen3vlmoe"], Silu),
    family("Qwen3.5, Qwen3.6", &["qwen3_5_moe"], &["qwen35moe", "qwen4exp"], Silu),
    Family { transposed: true, interleaved: true, biased: true, ..family("gpt-oss", &["gpt_oss"], &["gpt-oss"], GPT_OSS) },
    family("DeepSeek-V2", &["deepseek_v2"], &["deepseek2"], Silu),
    Family { dense_layers: 3, ..family("DeepSeek-V3", &["deepseek_v3", "deepseek_v32"], &["deepseek32"], Silu) },
    family("DeepSeek-V4", &["deepseek_v4", "deepseek_v41"], &["deepseek4", "deepseek41"], CLAMPED),
    Family { dense_layers: 1, ..family("GLM-4.5 to 4.7", &["glm4_moe", "glm4_moe_lite"], &["glm4moe"], Silu) },
    Family { dense_layers: 3, ..family("GLM-5", &["glm_moe_dsa"], &["glm-dsa"], Silu) },
    Family { dense_layers: 3, ..family("GLM-5.3-Flash", &["glm5_next"], &["glm5-next", "glm5next"], CLAMPED) },
    family("MiniMax-M2", &["minimax_m2"], &["minimax-m2"], Silu),
    family("MiniMax-M3", &["minimax_m3_vl", "minimax_m3"], &["minimax-m3"], GPT_OSS),
    Family { dense_layers: 1, ..family("Kimi-K2", &["kimi_k2", "kimi_k25"], &[], Silu) },
    family("Gemma-4", &["gemma4"], &["gemma4"], GeluTanh),
    family("Mixtral", &["mixtral"], &["llama"], Silu),
    Family { transposed: true, weight_on_input: true, ..family("Llama-4", &["llama4"], &["llama4"], Silu) },
    family("Granite MoE", &["granitemoe", "granitemoeshared", "granitemoehybrid"], &["granitemoe", "granitehybrid"], Silu),
    family("OLMoE", &["olmoe"], &["olmoe"], Silu),
    family("Nemotron-H", &["nemotron_h"], &["nemotron_h_moe"], Relu2),
    Family { dense_layers: 1, ..family("ERNIE-4.5", &["ernie4_5_moe"], &["ernie4_5-moe"], Silu) },
    Family { dense_layers: 2, ..family("LFM2-MoE", &["lfm2_moe"], &["lfm2moe"], Silu) },
    family("Hunyuan", &[], &["hunyuan-moe"], Silu),
    family("Ling 2", &[], &["bailingmoe2"], Silu),
    family("Step-3.5, Ling 3", &[], &["step35", "bailingmoe3"], CLAMPED_AFTER),
    family("Grok", &[], &["grok"], GeluTanh),
    family("SmallThinker", &[], &["smallthinker"], Relu),
    Family { math: Err(SOFT_CAPS), ..family("Kimi-K3, Inkling2", &["kimi_k3", "kimi_k31", "inkling2"], &["kimi-k3", "kimi-k31", "inkling2"], Silu) },
    Family { math: Err(POST_NORM), ..family("Muse Spark, Ergo", &["muse_spark", "ergo"], &["muse-spark"], Silu) },
];

impl Family {
    pub(crate) fn of_model_type(model_type: &str) -> Option<&'static Self> {
        let name = model_type.strip_suffix("_text").unwrap_or(model_type);
        FAMILIES.iter().find(|family| family.model_types.contains(&name))
    }

    pub(crate) fn of_gguf_name(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.gguf_names.contains(&name))
    }

    pub(crate) fn activation(&self, architecture: &str) -> Result<Activation> {
        let advice = if self.name == UNKNOWN.name { "; say what it is with --activation" } else { "" };
        self.math
            .map_err(|reason| error!(Unsupported, "cannot run the architecture {architecture:?}: {reason}{advice}"))
    }
}

/// The activation under the limit that a checkpoint states, where zero or infinity means no clamp.
pub(crate) fn with_stated_limit(activation: Activation, limit: f32) -> Result<Activation> {
    match (activation, limit == 0.0 || limit == f32::INFINITY) {
        (Activation::GptOss { .. }, true) => Ok(activation.with_limit(f32::MAX)),
        (Activation::SiluClamped { .. } | Activation::SiluClampedAfter { .. }, true) => Ok(Silu),
        (_, true) => Ok(activation),
        _ if activation.limit().is_some() => Ok(activation.with_limit(limit)),
        _ => Err(error!(
            Unsupported,
            "it states a clamp of {limit}, which its architecture is not known to have; say what is meant with \
             --activation and --limit"
        )),
    }
}
