//! A model's generated kernels.

mod files;
mod key;
mod save;

pub use key::{Family, Key, Problem};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A model's kernels, for any number of processors. It is native code: trust it as you would a library.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    #[doc(hidden)]
    pub units: Vec<Unit>,
}

/// One source file, with the entry points of one family.
#[derive(Clone, Debug)]
pub struct Unit {
    pub key: Key,
    /// What the runtime must know to launch it; each family has its own struct.
    pub plan: serde_json::Value,
    pub source: String,
    /// Absent for the generic GPU targets, which are compiled at load.
    pub binary: Option<Vec<u8>>,
}

impl Unit {
    pub fn plan<Plan: DeserializeOwned>(&self) -> Result<Plan> {
        Plan::deserialize(&self.plan).map_err(|error| {
            Error::Bundle(format!("the plan of {} is unusable ({error}); run `ftgen build` again", self.key.name()))
        })
    }
}

#[doc(hidden)]
impl Bundle {
    pub fn find(&self, family: Family, problem: &Problem, target: &str) -> Option<&Unit> {
        self.units
            .iter()
            .find(|Unit { key, .. }| key.family == family && key.target == target && key.problem == *problem)
    }

    /// The unit of the first of these targets that the bundle has, or an error that says what it has instead.
    pub fn require(&self, family: Family, problem: &Problem, targets: &[&str]) -> Result<&Unit> {
        let basis = Problem { precision: problem.precision.basis(), ..problem.clone() };
        let find = |target: &&str| self.find(family, problem, target).or_else(|| self.find(family, &basis, target));
        targets.iter().find_map(find).ok_or_else(|| {
            let keys = || self.units.iter().map(|unit| &unit.key);
            let list = |names: std::collections::BTreeSet<String>| Vec::from_iter(names).join(", ");
            Error::Bundle(if keys().any(|key| key.problem == *problem) {
                let built = list(keys().filter(|key| key.problem == *problem).map(|key| key.target.clone()).collect());
                let (family, wanted) = (family.name(), targets.join(" or "));
                format!(
                    "the bundle is for another processor: it has no {family} kernels for {wanted}, and was built for \
                     {built}; build one that has them, with `ftgen build --cpu` or `--gpu`"
                )
            } else {
                let built = list(keys().map(|key| key.problem.to_string()).collect());
                format!("the bundle is for another model: it holds [{built}], not {problem}; run `ftgen build`")
            })
        })
    }
}
