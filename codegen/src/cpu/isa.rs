//! What the generator knows of each tier.

use std::collections::BTreeMap;

use ftgen_core::tier::Tier;
use serde::Serialize;

/// What the prelude's `@multiply` does with four bytes of weights and four of inputs in each lane.
#[derive(Clone, Copy, PartialEq)]
pub enum Dot {
    /// Signed weights, 32-bit sums.
    Signed,
    /// Unsigned weights, 32-bit sums.
    Unsigned,
    /// Unsigned weights, and 16-bit sums of pairs, which saturate.
    Pairs,
}

#[derive(Serialize)]
pub struct Isa {
    /// 32-bit lanes in a vector.
    pub lanes: usize,
    /// The tier's features by LLVM's names, for templates to ask `has.avx2`.
    pub has: BTreeMap<String, bool>,
    #[serde(skip)]
    pub dot: Dot,
    /// Its file in `templates/cpu/isa/`.
    #[serde(skip)]
    pub prelude: &'static str,
}

impl Isa {
    pub fn of(tier: Tier) -> Self {
        let (prelude, lanes, dot) = match tier {
            Tier::Avx2 => ("x86", 8, Dot::Pairs),
            Tier::AvxVnni => ("x86", 8, Dot::Unsigned),
            Tier::Avx512 => ("x86", 16, Dot::Pairs),
            Tier::Avx512Vnni | Tier::Amx => ("x86", 16, Dot::Unsigned),
            Tier::Neon => ("neon", 4, Dot::Signed),
            Tier::NeonI8mm => ("neon", 4, Dot::Unsigned),
            _ => ("portable", 4, Dot::Signed),
        };
        let name = |feature: &str| (feature.trim_start_matches('+').replace('-', "_"), true);
        Self { lanes, has: tier.features().split(',').map(name).collect(), dot, prelude }
    }

    pub fn has(&self, feature: &str) -> bool {
        self.has.contains_key(feature)
    }
}
