//! The geometry of released models, for generating and timing kernels without their files.

use crate::family::Family;
use crate::options::Parameters;
use crate::plan::{Expectation, Outline};
use crate::synthetic::synthetic;
use crate::{Model, ModelOptions, Result};

pub(crate) struct Preset {
    name: &'static str,
    architecture: &'static str,
    /// Hidden size, expert width, experts, experts per token.
    geometry: [usize; 4],
    layers: Layers,
    /// The format that it was released in.
    format: &'static str,
}

/// The layers that have experts.
enum Layers {
    /// From the first, up to the count.
    From(usize, usize),
    /// The odd ones below the count.
    Odd(usize),
    /// Those marked `E`.
    Pattern(&'static str),
}
use Layers::{From, Odd, Pattern};

const fn preset(
    name: &'static str,
    architecture: &'static str,
    geometry: [usize; 4],
    layers: Layers,
    format: &'static str,
) -> Preset {
    Preset { name, architecture, geometry, layers, format }
}

const NEMOTRON_NANO: Layers = Pattern("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME");

#[rustfmt::skip]
const PRESETS: &[Preset] = &[
    preset("qwen3-30b-a3b",        "qwen3_moe",     [2048,   768, 128, 8], From(0, 48),   "bf16"),
    preset("qwen3-235b-a22b",      "qwen3_moe",     [4096,  1536, 128, 8], From(0, 94),   "bf16"),
    preset("qwen3-next-80b-a3b",   "qwen3_next",    [2048,   512, 512, 10], From(0, 48),  "bf16"),
    preset("qwen3.5-35b-a3b",      "qwen3_5_moe",   [2048,   512, 256, 8], From(0, 40),   "bf16"),
    preset("qwen3.6-35b-a3b",      "qwen3_5_moe",   [2048,   512, 256, 8], From(0, 40),   "bf16"),
    preset("qwen3.8-flash-next",   "qwen4_exp",     [2560,   640, 512, 10], From(0, 48),  "bf16"),
    preset("gpt-oss-20b",          "gpt_oss",       [2880,  2880,  32, 4], From(0, 24),   "mxfp4"),
    preset("gpt-oss-120b",         "gpt_oss",       [2880,  2880, 128, 4], From(0, 36),   "mxfp4"),
    preset("deepseek-v3",          "deepseek_v3",   [7168,  2048, 256, 8], From(3, 61),   "fp8_block"),
    preset("deepseek-v4-flash",    "deepseek_v4",   [4096,  2048, 256, 6], From(0, 43),   "mxfp4"),
    preset("deepseek-v4.1-flash",  "deepseek_v4",   [5120,  2304, 384, 6], From(0, 40),   "mxfp4"),
    preset("glm-4.5-air",          "glm4_moe",      [4096,  1408, 128, 8], From(1, 46),   "bf16"),
    preset("glm-4.7",              "glm4_moe",      [5120,  1536, 160, 8], From(3, 92),   "bf16"),
    preset("glm-5",                "glm_moe_dsa",   [6144,  2048, 256, 8], From(3, 78),   "bf16"),
    preset("glm-5.3-flash",        "glm5_next",     [4096,  2048, 288, 8], From(3, 45),   "bf16"),
    preset("minimax-m2",           "minimax_m2",    [3072,  1536, 256, 8], From(0, 62),   "fp8_block"),
    preset("minimax-m3",           "minimax_m3_vl", [6144,  3072, 128, 4], From(3, 60),   "bf16"),
    preset("kimi-k2",              "kimi_k2",       [7168,  2048, 384, 8], From(1, 61),   "fp8_block"),
    preset("gemma-4-26b-a4b",      "gemma4",        [2816,   704, 128, 8], From(0, 30),   "bf16"),
    preset("mixtral-8x7b",         "mixtral",       [4096, 14336,   8, 2], From(0, 32),   "bf16"),
    preset("llama-4-scout",        "llama4",        [5120,  8192,  16, 1], From(0, 48),   "bf16"),
    preset("llama-4-maverick",     "llama4",        [5120,  8192, 128, 1], Odd(48),       "bf16"),
    preset("granite-3.1-1b-a400m", "granitemoe",    [1024,   512,  32, 8], From(0, 24),   "bf16"),
    preset("olmoe-1b-7b",          "olmoe",         [2048,  1024,  64, 8], From(0, 16),   "bf16"),
    preset("nemotron-3-nano",      "nemotron_h",    [2688,  1856, 128, 6], NEMOTRON_NANO, "bf16"),
    preset("ernie-4.5-21b-a3b",    "ernie4_5_moe",  [2560,  1536,  64, 6], From(1, 28),   "bf16"),
    preset("lfm2-8b-a1b",          "lfm2_moe",      [2048,  1792,  32, 4], From(2, 24),   "bf16"),
];

/// The names that stand for a released model's geometry, with synthetic weights.
pub fn preset_names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|preset| preset.name)
}

impl Preset {
    pub fn named(name: &str) -> Option<&'static Self> {
        PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    pub fn open(&self, options: &ModelOptions) -> Result<Model> {
        let family = Family::of_model_type(self.architecture).expect("a preset has a family");
        let [hidden, intermediate, experts, top_k] = self.geometry;
        let outline = Outline {
            hidden,
            intermediate: Some(intermediate),
            experts: Some(experts),
            top_k,
            activation: options.choose_activation(family.activation(self.architecture), &Parameters::default())?,
            weight_on_input: options.weight_on_input || family.weight_on_input,
            expectation: Expectation::Experts,
        };
        let numbers: Vec<_> = match self.layers {
            From(first, count) => (first..count).collect(),
            Odd(count) => (1..count).step_by(2).collect(),
            Pattern(pattern) => pattern.match_indices('E').map(|(number, _)| number).collect(),
        };
        let outlines = numbers.into_iter().map(|number| (number, outline));
        synthetic(self.architecture, outlines, (self.format, family.biased), options)
    }
}
