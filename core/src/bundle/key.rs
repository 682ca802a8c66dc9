//! What a kernel is generated from.

use ftgen_formats::LayerSpec;
use serde::{Deserialize, Serialize};

use crate::Precision;

/// What is to be computed, apart from where and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub layer: LayerSpec,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// The CPU's expert kernels.
    Cpu,
    /// Dedup and the GPU's expert kernels for few tokens.
    GpuDecode,
    /// Sorting and the grouped GEMM.
    GpuPrefill,
    /// Ensure, fetch, publish and combine.
    GpuStep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub family: Family,
    pub problem: Problem,
    /// A CPU tier, a GPU architecture, or `cuda` or `hip` for source that suits any card.
    pub target: String,
}

impl Family {
    pub const GPU: [Self; 3] = [Self::GpuDecode, Self::GpuPrefill, Self::GpuStep];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::GpuDecode => "decode",
            Self::GpuPrefill => "prefill",
            Self::GpuStep => "step",
        }
    }
}

impl Problem {
    /// Tells apart problems whose readable names agree.
    pub fn fingerprint(&self) -> String {
        let mut digest = crate::disk::digest(&serde_json::to_vec(self).expect("a problem has only plain data"));
        digest.truncate(8);
        digest
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let LayerSpec { hidden, intermediate, experts, top_k, activation, .. } = self.layer;
        let (format, activation, precision) = (self.layer.format_name(), activation.name(), self.precision);
        write!(f, "{format} {hidden}x{intermediate} top {top_k} of {experts} {activation} {precision}")?;
        write!(f, " ({})", self.fingerprint())
    }
}

impl Key {
    /// The stem of its files, and its label, such as `cpu_q4_k_h2048_i512_fast_5d1c09aa_avx2`.
    pub fn name(&self) -> String {
        let Problem { layer, precision } = &self.problem;
        let (family, format) = (self.family.name(), layer.format_name().replace('+', "_"));
        let (hidden, intermediate, fingerprint) = (layer.hidden, layer.intermediate, self.problem.fingerprint());
        format!("{family}_{format}_h{hidden}_i{intermediate}_{precision}_{fingerprint}_{}", self.target)
    }

    pub fn is_amd(&self) -> bool {
        self.target == "hip" || self.target.starts_with("gfx")
    }

    /// The extensions of its source and of its binary.
    pub fn extensions(&self) -> (&'static str, &'static str) {
        match self.family {
            Family::Cpu => ("ll", "o"),
            _ if self.is_amd() => ("hip", "hsaco"),
            _ => ("cu", "cubin"),
        }
    }
}
