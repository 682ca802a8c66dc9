//! What an architecture's name implies and its files do not say. A new family is a row.

use ftgen_formats::Activation::{self, GeluTanh, Relu, Relu2, Silu};

use crate::Result;
use crate::error::error;
use crate::options::{GPT_OSS, SOFT_CAPPED};

/// Architectures whose experts are computed and stored alike.
#[derive(Debug)]
pub struct Family {
    pub name: &'static str,
    /// `model_type` in `config.json`, without a final `_text`.
    pub model_types: &'static [&'static str],
    /// `general.architecture` in a GGUF file.
    pub gguf_names: &'static [&'static str],
    /// With its default parameters, where a limit of 0 is none; or why ftgen cannot compute it.
    pub math: Result<Activation, &'static str>,
    pub weight_on_input: bool,
    /// Leading layers without experts, where the configuration is silent.
    pub(crate) dense_layers: usize,
    /// The experts have `intermediate_size`, whatever other widths the configuration names.
    pub(crate) has_one_width: bool,
    /// The default limit holds for a GGUF file that states none, too.
    pub(crate) always_clamps: bool,
    pub(crate) arrangement: Arrangement,
    pub(crate) biased: bool,
}

/// How stacked matrices lie. Each holds for a layer that has weights with this in their name; converters that rename them
/// also undo it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrangement {
    /// They are `[inputs, outputs]`. Shapes overrule this unless they are square.
    pub transposed: Option<&'static str>,
    /// A merged matrix alternates gate and up rows.
    pub interleaved: Option<&'static str>,
}

const fn transposed(stem: &'static str) -> Arrangement {
    Arrangement { transposed: Some(stem), interleaved: None }
}

const fn interleaved(stem: &'static str) -> Arrangement {
    Arrangement { transposed: None, interleaved: Some(stem) }
}

type Names = &'static [&'static str];

const fn family(name: &'static str, model_types: Names, gguf_names: Names, activation: Activation) -> Family {
    Family { name, model_types, gguf_names, math: Ok(activation), ..UNKNOWN }
}

const fn one_width(name: &'static str, model_types: Names, gguf_names: Names, activation: Activation) -> Family {
    Family { has_one_width: true, ..family(name, model_types, gguf_names, activation) }
}

const fn refused(name: &'static str, model_types: Names, gguf_names: Names, reason: &'static str) -> Family {
    Family { name, model_types, gguf_names, math: Err(reason), ..UNKNOWN }
}

/// For an architecture whose activation the user has named.
pub(crate) const UNKNOWN: Family = Family {
    name: "unknown",
    model_types: &[],
    gguf_names: &[],
    math: Err("ftgen does not know its experts' activation"),
    weight_on_input: false,
    dense_layers: 0,
    has_one_width: false,
    always_clamps: false,
    arrangement: Arrangement { transposed: None, interleaved: None },
    biased: false,
};

const CLAMPED: Activation = Activation::SiluClamped { limit: 10.0 };
const CLAMPED_AFTER: Activation = Activation::SiluClampedAfter { limit: 0.0 };
const GPT_OSS_ROWS: Arrangement = Arrangement { transposed: Some("gate_up_proj"), interleaved: Some("gate_up_proj") };
const BIASED: Family = Family { always_clamps: true, biased: true, ..one_width("", &[], &[], GPT_OSS) };

#[rustfmt::skip]
pub const FAMILIES: &[Family] = &[
    family("Qwen2 MoE", &["qwen2_moe"], &["qwen2moe"], Silu),
    family("Qwen3 MoE, Qwen3-Next", &["qwen3_moe", "qwen3_next"], &["qwen3moe", "qwen3next"], Silu),
    family("Qwen3-VL, Qwen3-Omni", &["qwen3_vl_moe", "qwen3_omni_moe", "qwen3_omni_moe_thinker"], &["qwen3vlmoe"], Silu),
    family("Qwen3.5 to Qwen4", &["qwen3_5_moe", "qwen4_exp", "qwen4_moe"], &["qwen35moe", "qwen4exp"], Silu),
    Family { name: "gpt-oss", model_types: &["gpt_oss"], gguf_names: &["gpt-oss"], arrangement: GPT_OSS_ROWS, ..BIASED },
    Family { name: "gpt-oss from Ollama", gguf_names: &["gptoss"], arrangement: interleaved("ffn_gate_up"), ..BIASED },
    Family { name: "OpenAI Privacy Filter", model_types: &["openai_privacy_filter"], arrangement: transposed("gate_up_proj"), ..BIASED },
    family("DeepSeek-V2", &["deepseek_v2", "deepseek_ocr2"], &["deepseek", "deepseek2", "deepseek2-ocr"], Silu),
    Family { dense_layers: 3, ..family("DeepSeek-V3", &["deepseek_v3", "deepseek_v32"], &["deepseek32"], Silu) },
    Family { always_clamps: true, ..family("DeepSeek-V4", &["deepseek_v4", "deepseek_v41"], &["deepseek4", "deepseek41"], CLAMPED) },
    Family { dense_layers: 1, ..family("GLM-4.5 to 4.7", &["glm4_moe", "glm4_moe_lite", "glm4v_moe"], &["glm4moe"], Silu) },
    Family { dense_layers: 3, ..family("GLM-5", &["glm_moe_dsa"], &["glm-dsa"], Silu) },
    Family { dense_layers: 3, ..family("GLM-5.3-Flash", &["glm5_next"], &["glm5-next", "glm5next"], CLAMPED) },
    one_width("MiniMax-01 to M2", &["minimax", "minimax_m2"], &["minimax-01", "minimax-m2"], Silu),
    Family { always_clamps: true, ..family("MiniMax-M3", &["minimax_m3_vl", "minimax_m3"], &["minimax-m3"], GPT_OSS) },
    Family { dense_layers: 1, ..family("Kimi-K2, Kimi-Linear", &["kimi_k2", "kimi_k25", "kimi_linear"], &["kimi-linear"], Silu) },
    Family { dense_layers: 1, ..family("Kimi-K3", &["kimi_k3", "kimi_k31"], &["kimi-k3", "kimi-k31"], SOFT_CAPPED) },
    Family { arrangement: interleaved("w13_weight"), ..family("Inkling", &["inkling", "inkling_mm_model"], &[], Silu) },
    Family { arrangement: interleaved("w13_weight"), ..family("Inkling2", &["inkling2", "inkling2_loop"], &["inkling2", "inkling2_loop"], SOFT_CAPPED) },
    family("Gemma-4, DiffusionGemma", &["gemma4", "diffusion_gemma"], &["gemma4"], GeluTanh),
    one_width("Mixtral, Phi-3.5", &["mixtral", "phimoe"], &["llama", "mistral3", "phimoe"], Silu),
    family("Mistral 4", &["mistral4", "mistral_large4"], &["mistral4", "mistral-large4"], Silu),
    Family { arrangement: transposed("gate_up_proj"), weight_on_input: true, ..one_width("Llama-4", &["llama4"], &["llama4"], Silu) },
    one_width("Granite MoE", &["granitemoe", "granitemoeshared", "granitemoehybrid", "granitemoe_swa"], &["granite", "granitemoe", "granitehybrid", "granite_swa"], Silu),
    one_width("OLMoE, FlexOlmo", &["olmoe", "flex_olmo"], &["olmoe"], Silu),
    family("Nemotron-H", &["nemotron_h"], &["nemotron_h_moe"], Relu2),
    Family { dense_layers: 1, ..family("ERNIE-4.5", &["ernie4_5_moe"], &["ernie4_5-moe"], Silu) },
    Family { dense_layers: 2, ..family("LFM2-MoE", &["lfm2_moe"], &["lfm2moe", "lfm3"], Silu) },
    family("Hunyuan, HY 3", &["hunyuan_v1_moe", "hy_v3"], &["hunyuan-moe", "hy_v3"], Silu),
    family("HY 4", &["hy_v4", "hy_v4_vl"], &["hy_v4"], CLAMPED),
    Family { always_clamps: true, ..family("Maple", &[], &["maple"], Activation::SiluClamped { limit: 7.0 }) },
    family("Ling, Ling 2", &[], &["bailingmoe", "bailingmoe2"], Silu),
    family("Step-3.5, Step-3.7, Ling 3", &["step3p5", "step3p7", "bailing_hybrid"], &["step35", "bailingmoe3"], CLAMPED_AFTER),
    Family { arrangement: transposed("experts."), ..one_width("Aria", &["aria"], &[], Silu) },
    one_width("Jamba, Cohere2", &["jamba", "cohere2_moe"], &["jamba", "cohere2moe"], Silu),
    family("Grok", &[], &["grok"], GeluTanh),
    family("SmallThinker", &[], &["smallthinker"], Relu),
    family(
        "Others",
        &[
            "afmoe", "axk1", "axk2", "beam", "dots1", "dots3_note", "exaone_moe", "flint", "kolibri1", "kolibri1_1", "laguna",
            "lara_mini", "longcat_flash", "mellum", "mimo_v2_flash", "minicpm5_moe", "solar_open", "unlimited_ocr", "zaya",
        ],
        &[
            "afmoe", "arctic", "beam", "clover_moe", "dbrx", "dots1", "dots3note", "exaone-moe", "flint", "grovemoe",
            "k2-horizon", "kolibri1", "laguna", "llada-moe", "maion-coder", "mellum", "metis16", "mimo2", "minicpm", "refact",
            "rnd1", "xing4_0", "zaya1", "zonos3",
        ],
        Silu,
    ),
    refused("Muse Spark, Ergo", &["muse_spark", "ergo"], &["muse-spark"], "it has a norm after each expert, which ftgen lacks"),
    refused("DBRX", &["dbrx"], &[], "its safetensors join all experts in one matrix; use a GGUF file of it"),
    refused("ERNIE-4.5-VL", &["ernie4_5_vl_moe"], &[], "each layer has two sets of experts, of different widths"),
    refused("JetMoE", &["jetmoe"], &[], "its attention has experts too, under the same names"),
    refused("Doge", &["doge"], &[], "its experts are single vectors, not matrices"),
    refused("Switch, NLLB-MoE", &["switch_transformers", "nllb-moe"], &[], "it has two stacks of layers, and a plain ReLU without a gate"),
    refused("Nomic BERT, ViTPose", &["vitpose", "vitpose_backbone"], &["bert", "nomic-bert-moe"], "its experts have no gate, and no activation that ftgen has"),
    refused("DFlash", &[], &["dflash"], "it is a draft model, whose activation depends on the model that it drafts for"),
];

impl Family {
    pub fn of_model_type(model_type: &str) -> Option<&'static Self> {
        let name = model_type.strip_suffix("_text").unwrap_or(model_type);
        FAMILIES.iter().find(|family| family.model_types.contains(&name))
    }

    pub(crate) fn of_gguf_name(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.gguf_names.contains(&name))
    }

    pub(crate) fn activation(&self, architecture: &str) -> Result<Activation> {
        let advice = if self.name == UNKNOWN.name { "; say what it is with the option `activation`" } else { "" };
        self.math
            .map_err(|reason| error!(Unsupported, "cannot run the architecture {architecture:?}: {reason}{advice}"))
    }
}
