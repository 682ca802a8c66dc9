//! `ftgen bench step`: ensure, the handshake and fetch, each by itself under graph replay.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use ftgen_codegen::{Family, Key, Problem};
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::cache::{CachedLayer, Ensure, Expert, Fetch, SlotCache};
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::gpu::step::StepKernels;
use ftgen_runtime::profile::Hardware;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::{CacheStats, DeviceStep, Options, Policy, Wait};
use serde_json::{Value, json};

use super::Common;
use super::bw::geometry;
use super::measure::median;
use super::plot::Chart;
use super::table::{Table, figure, percent};
use super::transfers::{self, Link};

const LAYERS: usize = 40;
const ROUNDS: usize = 9;

#[derive(clap::Args)]
pub struct Arguments {
    /// Hidden size, expert width, experts and routes per token
    #[arg(long, value_name = "H,I,E,K", value_parser = geometry, default_value = "2048,512,256,8")]
    geometry: [usize; 4],
    /// The weights' format
    #[arg(long, default_value = "nvfp4")]
    format: String,
    /// Tokens per step, for ensure
    #[arg(long, value_delimiter = ',', default_value = "1,8,64", value_parser = clap::value_parser!(u32).range(1..=4096))]
    batch: Vec<u32>,
    /// The slots that 40 layers share, for ensure
    #[arg(long, default_value_t = 4096)]
    slots: usize,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0)]
    device: usize,
    #[command(flatten)]
    common: Common,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let problem =
        Problem { layer: LayerSpec::uniform(&arguments.format, arguments.geometry)?, precision: Default::default() };
    let (spec, device) = (&problem.layer, Device::open(arguments.device)?);
    let hardware = Hardware::new(&Options::default(), Some(&device.info().name))?;
    let key = Key { family: Family::GpuStep, problem: problem.clone(), target: device.info().target.name.clone() };
    let kernels = StepKernels::new(&device, &arguments.common.bundle(&[key], &hardware)?, &problem)?;
    let mut cases = Vec::<Value>::new();

    let title = format!("ensure, with {} full slots", arguments.slots);
    let mut ensure = Table::new(&title, &["batch", "missing", "fetches", "µs"]);
    let mut chart = Chart { title, x_label: "batch", y_label: "µs", bars: true, ..Chart::default() };
    for (&batch, share) in arguments.batch.iter().flat_map(|batch| [0.0, 0.25, 1.0].map(|share| (batch, share))) {
        let (us, stats) = time_ensure(&kernels, spec, arguments.slots, batch as usize, share)?;
        let (missing, fetches) = (1.0 - stats.hit_rate().unwrap_or(1.0), stats.fetched as f64 / stats.calls as f64);
        ensure.row([batch.to_string(), percent(missing), figure(fetches), figure(us)]);
        chart.points.push((format!("{} missing", percent(share)), batch.to_string(), us));
        cases.push(json!({"case": "ensure", "batch": batch, "miss_share": missing, "fetched": fetches, "us": us}));
    }

    let mut handshake = Table::new("publish to combine, with a CPU that only copies a token", &["wait", "µs"]);
    for wait in [Wait::Stream, Wait::Spin] {
        let (times, wait) = transfers::round_trips(&kernels, spec.hidden, wait, ROUNDS)?;
        let us = median(times.iter().map(|time| time.as_secs_f64() * 1e6));
        handshake.row([wait.to_string(), figure(us)]);
        cases.push(json!({"case": "handshake", "wait": wait, "us": us}));
    }

    let link = Link::new(&kernels, &Arc::new(ftgen::measure::synthetic_records(spec, 0, 2)?))?;
    let mut fetch = Table::new("fetch, beside a linear pinned copy", &["experts", "GB/s", "copy, GB/s", "ratio"]);
    for experts in [1, 2, 8] {
        let rounds = (0..ROUNDS).map(|_| Ok((link.fetch_gbps(experts)?, link.copy_gbps(experts)?)));
        let (fetched, copied): (Vec<_>, Vec<_>) = rounds.collect::<Result<_>>()?;
        let (gbps, copy_gbps) = (median(fetched), median(copied));
        fetch.row([experts.to_string(), figure(gbps), figure(copy_gbps), percent(gbps / copy_gbps)]);
        cases.push(json!({"case": "fetch", "experts": experts, "gbps": gbps, "copy_gbps": copy_gbps}));
    }
    let report = json!({"hardware": hardware, "cases": cases});
    arguments.common.finish(&hardware, &report, &[ensure, handshake, fetch], &[chart])
}

/// The µs of a launch on a full cache that lacks `share` of each step's experts, and what it counted.
fn time_ensure(
    kernels: &StepKernels,
    spec: &LayerSpec,
    slots: usize,
    batch: usize,
    share: f64,
) -> Result<(f64, CacheStats)> {
    let (experts, routes, stream) = (spec.experts, batch * spec.top_k, kernels.device.stream()?);
    // The hits of all calls must fit together.
    let calls = (slots / routes.min(experts)).clamp(1, LAYERS);
    let ids = Sample::new(&LayerSpec { hidden: 1, ..spec.clone() }, calls * batch, 0).ids;
    let routed: BTreeSet<Expert> = ids.iter().enumerate().map(|(route, &id)| (route / routes, id as usize)).collect();
    let mut rng = fastrand::Rng::with_seed(0);
    let hits: BTreeSet<_> = routed.iter().copied().filter(|_| rng.f64() >= share).collect();
    let mut others: Vec<_> = (0..LAYERS * experts).map(|entry| (entry / experts, entry % experts)).collect();
    rng.shuffle(&mut others);
    others.retain(|expert| !routed.contains(expert));
    let mut residents: Vec<_> = hits.iter().copied().chain(others).take(slots).collect();
    rng.shuffle(&mut residents);

    let layer = CachedLayer { experts, owned: 0..experts, pool: 0, record_bytes: 16 };
    let mut cache = SlotCache::new(kernels, Policy::default(), vec![layer; LAYERS], routes)?;
    for layer in 0..LAYERS {
        let uses =
            (0..experts).map(|expert| rng.u64(1..1000) + if hits.contains(&(layer, expert)) { 1 << 16 } else { 0 });
        cache.remember(layer, &uses.collect::<Vec<_>>(), spec.top_k)?;
    }
    cache.assign(0, slots, &residents)?;
    let buffers = StepBuffers::new(&kernels.device, 0, ids.len())?;
    buffers.ids.write(0, &ids)?;
    let first = buffers.step(batch, spec.top_k);
    let call = |layer: usize| {
        let step = DeviceStep { ids: first.ids.skip(layer * routes), ..first };
        // SAFETY: the buffers hold these steps, and each replay is waited for.
        unsafe {
            cache.ensure(&stream, layer, &step, &Ensure { clamp: true, weights: true, ..Ensure::new(Fetch::ALL) })
        }
    };
    let graph = stream.capture(|| (0..calls).try_for_each(call))?;
    let maps = [&cache.entries, &cache.pools[0].table];
    let saved = [maps[0].read::<u8>()?, maps[1].read::<u8>()?];
    let round = |_| {
        maps.iter().zip(&saved).try_for_each(|(map, saved)| map.write(0, saved))?;
        // SAFETY: as above.
        Ok(unsafe { transfers::time_replay(&stream, &graph) }?.as_secs_f64() * 1e6 / calls as f64)
    };
    let times: Vec<_> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
    Ok((median(times), cache.stats.read()?[0]))
}
