//! The ensure kernel against the policy's model.

use ftgen::measure::CacheModel;
use ftgen_codegen::{Family, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::cache::{CachedLayer, Ensure, Fetch, SlotCache};
use ftgen_runtime::gpu::step::StepKernels;
use ftgen_runtime::gpu::step::abi::Stats;
use ftgen_runtime::{Dtype, Policy};
use ftgen_testkit::gpu::{Card, on_cards};

use crate::rig::problem;

struct Case {
    layers: usize,
    experts: usize,
    slots: usize,
    top_k: usize,
    batches: &'static [usize],
    steps: usize,
    fetch: Fetch,
}

fn kernels(card: &Card, experts: usize, schedule: &str) -> StepKernels {
    let problem = problem(&LayerSpec::uniform("q4_0", [32, 32, experts, 1]).unwrap());
    let bundle = card.bundle_with(&card.keys(&[Family::GpuStep], &problem), &schedule.parse::<Schedule>().unwrap());
    StepKernels::new(card.device(), &bundle, &problem).unwrap()
}

/// Random steps, which take the batch sizes, clamping and the weights' types in turn.
fn compare(kernels: &StepKernels, policy: Policy, case: &Case) {
    let Case { layers, experts, slots, top_k, batches, steps, fetch } = *case;
    let most_routes = top_k * batches.iter().max().unwrap();
    let shape = CachedLayer { experts, owned: 0..experts, pool: 0, record_bytes: 16 };
    let mut cache = SlotCache::new(kernels, policy, vec![shape; layers], most_routes).unwrap();
    cache.assign(0, slots, &[]).unwrap();
    let mut model = CacheModel::new(policy, layers, experts, slots);
    let (buffers, stream) =
        (StepBuffers::new(&kernels.device, 4, most_routes).unwrap(), kernels.device.stream().unwrap());
    let mut rng = fastrand::Rng::with_seed(slots as u64);

    for number in 0..steps {
        let (layer, tokens) = (rng.usize(..layers), batches[number % batches.len()]);
        let (clamp, narrow, routes) = (number & 2 != 0, number & 4 != 0, tokens * top_k);
        // Low ids are the likelier, some repeat, and a few are -1.
        let ids: Vec<_> =
            (0..routes).map(|_| rng.i32(-1..experts as i32).min(rng.i32(0..2 * experts as i32))).collect();
        let bits: Vec<u16> = (0..routes).map(|_| rng.u16(0x3c00..0x3f80)).collect();
        let encode = |bits: &[u16]| -> Vec<u16> {
            if narrow { bits.to_vec() } else { bits.iter().flat_map(|&high| [0, high]).collect() }
        };
        let mut step = buffers.step(tokens, top_k);
        step.weights.dtype = if narrow { Dtype::Bf16 } else { Dtype::F32 };
        buffers.ids.write(0, &ids).unwrap();
        buffers.weights.write(0, &encode(&bits)).unwrap();
        // SAFETY: the wait follows.
        unsafe { cache.ensure(&stream, layer, &step, &Ensure { clamp, weights: true, ..Ensure::new(fetch) }) }.unwrap();
        stream.synchronize().unwrap();

        let before = model.slot_of.clone();
        let expected = model.step(layer, &ids, fetch);
        let label = format!("{policy}, {slots} slots, step {number}");
        let slot_numbers = expected.iter().map(|slot| slot.map_or(if clamp { 0 } else { -1 }, |slot| slot as i32));
        assert_eq!(cache.route_slots.read::<i32>().unwrap()[..routes], Vec::from_iter(slot_numbers), "{label}");
        let cpu_ids = expected.iter().zip(&ids).map(|(slot, &id)| if slot.is_some() { -1 } else { id });
        assert_eq!(cache.cpu_ids.read::<i32>().unwrap()[..routes], Vec::from_iter(cpu_ids), "{label}");
        let kept = encode(&Vec::from_iter(expected.iter().zip(&bits).map(|(slot, &bits)| slot.map_or(0, |_| bits))));
        assert_eq!(cache.gpu_weights.read::<u16>().unwrap()[..kept.len()], kept, "{label}");

        let entries = (0..layers).flat_map(|layer| cache.entries(layer).unwrap());
        assert_eq!(Vec::from_iter(entries.map(|entry| usize::try_from(entry.slot).ok())), model.slot_of, "{label}");
        let holders = cache.holders(0).unwrap().into_iter().map(|held| held.map(|(layer, e)| layer * experts + e));
        assert_eq!(Vec::from_iter(holders), model.holders, "{label}");
        let list = cache.fetches.read::<u32>().unwrap();
        let mut fetched: Vec<_> = list[2..][..2 * list[0] as usize].chunks(2).map(|pair| (pair[0], pair[1])).collect();
        fetched.sort_unstable();
        let arrived = |expert: usize| {
            model.slot_of[layer * experts + expert].filter(|_| before[layer * experts + expert].is_none())
        };
        let arrivals = (0..experts).filter_map(|expert| Some((expert as u32, arrived(expert)? as u32)));
        assert_eq!(fetched, Vec::from_iter(arrivals), "{label}");
    }

    let stats = cache.stats.read::<Stats>().unwrap();
    assert_eq!(stats[1..], model.stats);
    let total = |count: fn(&Stats) -> u64| model.stats.iter().map(count).sum::<u64>();
    let totals = [total(|s| s.missing), total(|s| s.fetched), total(|s| s.active), steps as u64];
    assert_eq!([stats[0].missing, stats[0].fetched, stats[0].active, stats[0].calls], totals);
    kernels.take_fault().unwrap();
}

const SMALL: Case =
    Case { layers: 3, experts: 32, slots: 40, top_k: 8, batches: &[1, 4], steps: 300, fetch: Fetch::Fraction(0.5) };

on_cards! {
    fn follows_the_model(card: &Card) {
        let kernels = kernels(card, 32, "");
        for &policy in Policy::ALL {
            compare(&kernels, policy, &SMALL);
            // With fewer slots than a step has experts, those in use must stay.
            for (slots, fetch) in [(5, Fetch::ALL), (0, Fetch::ALL), (40, Fetch::AtMost(1))] {
                compare(&kernels, policy, &Case { slots, fetch, steps: 24, ..SMALL });
            }
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn follows_the_model_in_a_large_cache(card: &Card) {
        let large = Case { layers: 4, experts: 700, slots: 1500, top_k: 8, batches: &[1, 64, 200], steps: 24, fetch: Fetch::ALL };
        compare(&kernels(card, 700, ""), Policy::default(), &Case { batches: &[8192], steps: 3, ..large });
        // With few threads the first bound on the victims is loose, and their list overflows.
        for schedule in ["", "ensure_threads=64"] {
            let kernels = kernels(card, 700, schedule);
            Policy::ALL.iter().for_each(|&policy| compare(&kernels, policy, &large));
        }
    }
}

/// The hit rate of `tokens` tokens whose routes favour 16 experts from `first_hot` on.
fn hit_rate(model: &mut CacheModel, rng: &mut fastrand::Rng, first_hot: i32, tokens: usize) -> f64 {
    model.stats.fill(Stats::default());
    for layer in (0..tokens * 8).map(|step| step % 8) {
        let ids: Vec<_> =
            (0..8).map(|_| if rng.f32() < 0.8 { first_hot + rng.i32(0..16) } else { rng.i32(0..64) }).collect();
        model.step(layer, &ids, Fetch::ALL);
    }
    model.stats.iter().map(|stats| stats.hit_rate().unwrap()).sum::<f64>() / 8.0
}

#[test]
fn the_default_policy_survives_a_cache_smaller_than_a_token() {
    let rate = |policy| hit_rate(&mut CacheModel::new(policy, 8, 64, 40), &mut fastrand::Rng::with_seed(1), 0, 300);
    // A fixed set of hot experts, in the slots that one step does not need for its misses, hits 0.2.
    assert!(rate(Policy::Lru) < 0.01 && rate(Policy::default()) > 0.2, "{}", rate(Policy::default()));
}

#[test]
fn the_default_policy_follows_a_change_of_topic() {
    let (mut model, mut rng) = (CacheModel::new(Policy::default(), 8, 64, 136), fastrand::Rng::with_seed(2));
    let mut rate = |first_hot, tokens| hit_rate(&mut model, &mut rng, first_hot, tokens);
    let [_, before, change, _, after] =
        [(0, 2000), (0, 200), (32, 10), (32, 90), (32, 200)].map(|(hot, n)| rate(hot, n));
    assert!(before > 0.75 && change < 0.4 && after > before - 0.03, "{before} {change} {after}");
}
