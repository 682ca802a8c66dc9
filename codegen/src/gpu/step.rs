//! Generates ensure, fetch, publish and combine. Of the problem, they need only a bound on the experts.

use std::collections::BTreeMap;

use ftgen_core::abi::ahead;
use ftgen_core::abi::step::{self as abi, StepPlan};
use ftgen_core::target::Target;
use serde_json::json;

use crate::schedule::Choices;
use crate::{Generated, Key, Knob, Result, Schedule, render};

pub fn knobs(_: &Key) -> Vec<Knob> {
    vec![
        Knob::new("ensure_threads", abi::MOST_THREADS.into(), [256, 512, 1024]),
        // PCIe 5 fills up with 128 KiB in flight; these give twice that.
        Knob::new("fetch_blocks", 32, [8, 16, 32, 64]),
        Knob::new("fetch_threads", 256, [128, 256, 512]),
        Knob::new("fetch_depth", 2, [1, 2, 4]),
    ]
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    let choices = Choices::new(knobs(key), schedule);
    let plan = StepPlan {
        most_experts: key.problem.layer.experts.next_multiple_of(512),
        ensure_threads: choices.power_of_two("ensure_threads", 64..=abi::MOST_THREADS)?,
        fetch_blocks: choices.power_of_two("fetch_blocks", 1..=1024)?,
        fetch_threads: choices.power_of_two("fetch_threads", 32..=abi::MOST_THREADS)?,
    };
    let mut constants = BTreeMap::from_iter(abi::CONSTANTS.iter().chain(ahead::CONSTANTS).copied());
    constants.extend([
        ("MOST_EXPERTS", plan.most_experts as u32),
        ("ENSURE_THREADS", plan.ensure_threads),
        ("FETCH_THREADS", plan.fetch_threads),
        ("FETCH_DEPTH", choices.power_of_two("fetch_depth", 1..=8)?),
    ]);
    let constants: Vec<_> = constants.into_iter().map(|(name, value)| format!("{name} = {value}u")).collect();
    let structs = [abi::definitions(), ahead::definitions()].concat();
    let context = json!({"target": Target::parse(&key.target)?, "constants": constants, "structs": structs});
    Ok(Generated::new(render("gpu/step/unit.cu.tera", &context)?, &plan))
}
