//! `ftgen bench cache`: replays a trace through the model of the GPU cache.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ftgen::measure::CacheModel;
use ftgen_runtime::gpu::cache::Fetch;
use ftgen_runtime::{Policy, Pools};
use serde::Serialize;

use super::Common;
use super::plot::Chart;
use super::table::Table;
use super::trace::Trace;
use crate::commands::arguments::{one_of, share};

#[derive(clap::Args)]
pub struct Arguments {
    /// A safetensors file with `ids` [tokens, layers, k]
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Experts that the cache holds, over all layers
    #[arg(long, value_delimiter = ',', required = true)]
    slots: Vec<usize>,
    /// Which expert a full cache gives up
    #[arg(long, value_delimiter = ',', value_parser = one_of(Policy::ALL, Policy::name), default_value = "decayed", ignore_case = true)]
    policy: Vec<Policy>,
    /// One pool for all layers of a layout, or one per layer
    #[arg(long, value_parser = one_of(Pools::ALL, Pools::name), default_value = "layout", ignore_case = true)]
    pools: Pools,
    /// The share of each step's misses that is fetched; the others are not cached
    #[arg(long, value_name = "SHARE", value_parser = share, default_value_t = 1.0)]
    fetch_fraction: f64,
    /// Tokens per step
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    batch: u32,
    /// A step's tokens follow each other, as drafted ones do, rather than belong to separate sequences
    #[arg(long)]
    drafts: bool,
    /// Before each step, fetch the first N uncached experts of the trace's `guess` into spare slots
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=256))]
    look_ahead: u32,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    policy: Policy,
    slots: usize,
    /// Of a step's distinct experts, the share that was resident.
    hit_rate: f64,
    /// Of a step's distinct experts, the share that was fetched.
    fetch_rate: f64,
    /// With look-ahead: the share of the misses that had been fetched early.
    #[serde(skip_serializing_if = "Option::is_none")]
    covered: Option<f64>,
    /// With look-ahead: the share of the early fetches that no route used.
    #[serde(skip_serializing_if = "Option::is_none")]
    wasted: Option<f64>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    first: Case,
    tokens: usize,
    layers: usize,
    experts: usize,
    cases: &'a [Case],
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut trace = Trace::read(&arguments.trace)?;
    trace.drafts = arguments.drafts;
    ensure!(
        arguments.look_ahead == 0 || trace.has_guesses(),
        "--look-ahead needs a trace with `guess`, expert ids of the shape [{}, {}, any]",
        trace.tokens,
        trace.layers
    );
    let sweep = |sizes: &[usize]| -> Vec<_> {
        let cases = arguments.policy.iter().flat_map(|&policy| sizes.iter().map(move |&slots| (policy, slots)));
        cases.map(|(policy, slots)| replay(&trace, &arguments, policy, slots)).collect()
    };
    let (cases, Trace { tokens, layers, experts, .. }) = (sweep(&arguments.slots), &trace);
    let mut headings = vec!["policy", "slots", "cached", "hit rate", "fetch rate"];
    headings.extend(["covered", "wasted"].into_iter().filter(|_| arguments.look_ahead > 0));
    let mut table = Table::new("The cache, starting empty", &headings);
    for Case { policy, slots, hit_rate, fetch_rate, covered, wasted } in &cases {
        let shares = [(*slots as f64 / (layers * experts) as f64).min(1.0), *hit_rate, *fetch_rate];
        let shares = shares.into_iter().chain(*covered).chain(*wasted);
        table.row(
            [policy.to_string(), slots.to_string()].into_iter().chain(shares.map(|x| format!("{:.1}%", 100.0 * x))),
        );
    }

    // One size makes no curve.
    let sizes = [1, 2, 3, 4, 6, 8, 12].map(|sixteenths| layers * experts * sixteenths / 16);
    let curve =
        if arguments.common.plot.is_some() && arguments.slots.len() == 1 { sweep(&sizes) } else { cases.clone() };
    let points =
        curve.iter().map(|case| (case.policy.to_string(), case.slots.to_string(), 100.0 * case.hit_rate)).collect();
    let chart = Chart {
        title: "Hit rate by cache size".into(),
        x_label: "slots",
        y_label: "hit rate, %",
        points,
        ..Chart::default()
    };
    let report = Report { first: cases[0], tokens: *tokens, layers: *layers, experts: *experts, cases: &cases };
    let heading = format!("{tokens} tokens, {layers} layers, top {} of {experts} experts", trace.top_k);
    arguments.common.finish(heading, &report, &[table], &[chart])
}

fn replay(trace: &Trace, arguments: &Arguments, policy: Policy, slots: usize) -> Case {
    let (batch, fetch) = (arguments.batch as usize, Fetch::Fraction(arguments.fetch_fraction as f32));
    let count = if arguments.pools == Pools::PerLayer { trace.layers } else { 1 };
    let pool = |number| {
        CacheModel::new(
            policy,
            trace.layers / count,
            trace.experts,
            slots / count + usize::from(number < slots % count),
        )
    };
    let mut pools: Vec<_> = (0..count).map(pool).collect();
    let (look_ahead, mut early_fetches, mut used) = (arguments.look_ahead as usize, 0, 0);
    for step in 0..trace.steps(batch) {
        for layer in 0..trace.layers {
            let (pool, routes) = (&mut pools[layer % count], trace.routes(step, layer, batch));
            let early = pool.uncached(layer / count, trace.guesses(step, layer, batch), look_ahead);
            early_fetches += early.len();
            used += early.iter().filter(|&&expert| routes.contains(&(expert as i32))).count();
            pool.step_after(&early, layer / count, &routes, fetch);
        }
    }
    let (mut active, mut missing, mut fetched) = (0, 0, 0);
    for stats in pools.iter().flat_map(|pool| &pool.stats) {
        (active, missing, fetched) = (active + stats.active, missing + stats.missing, fetched + stats.fetched);
    }
    Case {
        policy,
        slots,
        hit_rate: (active - missing) as f64 / active as f64,
        fetch_rate: fetched as f64 / active as f64,
        covered: (look_ahead > 0).then(|| used as f64 / missing.max(1) as f64),
        wasted: (look_ahead > 0).then(|| (early_fetches - used) as f64 / early_fetches.max(1) as f64),
    }
}
