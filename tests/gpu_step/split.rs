//! The model behind the self-tuning split, against two sides whose costs are known.

use ftgen_codegen::{Family, Schedule, generate};
use ftgen_runtime::gpu::driver::Launch;
use ftgen_testkit::gpu::Card;

use crate::rig::{problem, small_layer};

/// Runs steps in made-up time. It writes what the last half took, and what the best splits would have.
/// Block 0 is told which side ended last, as with a combine that polls.
const SIMULATION: &str = r#"
KERNEL(WARP) void simulate(float* all) {
    float* totals = all + 2 * blockIdx.x;
    Balance b = {};
    b.link_each = FIRST_LINK_EACH, b.cpu_each = FIRST_CPU_EACH, b.cpu_fixed = b.gpu_fixed = 9000;
    HeadStart head = {EARLY, EARLY, 0, 0.35f};
    u32 random = 1;
    const auto draw = [&](u32 count) { return ((random = random * 1664525 + 1013904223) >> 16) % count; };
    for (u32 step = 0; step < 2000 && threadIdx.x == 0; step++) {
        const u32 misses = FEWEST_MISSES + draw(7), warm = MOST_WARM ? 1 + draw(MOST_WARM) : 0;
        head.warm = warm;
        const u32 fetches = balanced_fetches(b, head, misses, misses);
        const float slowness = 1 + draw(100) / 2000.0f;
        const auto link = [&](u32 fetches) { return (fetches - EARLY) * 55000.0f; };
        const auto gpu = [&](u32 fetches) { return GPU_FIXED + link(fetches); };
        const auto cpu = [&](u32 fetches) { return 12000 + (misses - fetches - 0.6f * min(warm, misses - fetches)) * CPU_EACH * slowness; };
        const float took = fmaxf(gpu(fetches), cpu(fetches));
        b.fetches = fetches, b.cpu_experts = misses - fetches, b.fetched = link(fetches);
        head.warm = min(warm, misses - fetches);
        const Last last = blockIdx.x ? Last::Unknown : took == gpu(fetches) ? Last::Gpu : Last::Cpu;
        learn(b, head, Answer{0, u32(cpu(fetches) - 12000), 0}, took, last);
        b.forgone = 0;
        float best = took;
        for (u32 other = EARLY; other < misses; other++) best = fminf(best, fmaxf(gpu(other), cpu(other)));
        if (step >= 1000) totals[0] += took, totals[1] += best;
    }
}
"#;

/// `constants` are those that the simulation names, with times in ns. The link takes 55 µs for an expert.
fn assert_near_the_best_split(constants: &str, margin: f32) {
    let card = Card::emulated("sm_90");
    let key = card.keys(&[Family::GpuStep], &problem(&small_layer())).remove(0);
    let source =
        generate(&key, &Schedule::default()).unwrap().source + &format!("constexpr u32 {constants};") + SIMULATION;
    let simulate = card.device().module(&source, None).unwrap().function("simulate").unwrap();
    let (stream, totals) = (card.device().stream().unwrap(), card.device().zeroed(16).unwrap());
    // SAFETY: the kernel writes four floats, and the buffer outlives the wait.
    unsafe { stream.launch(&simulate, Launch::new(2, 32), &totals.ptr()) }.unwrap();
    stream.synchronize().unwrap();
    let totals = totals.read::<f32>().unwrap();
    assert!(totals[1] > 0.0 && totals[0] < margin * totals[1] && totals[2] < margin * totals[3], "{totals:?}");
}

#[test]
fn a_link_that_ends_last_is_not_given_more_and_more() {
    let costs = "GPU_FIXED = 100000, CPU_EACH = 23000, FIRST_LINK_EACH = 80000, FIRST_CPU_EACH = 44000";
    assert_near_the_best_split(&format!("{costs}, FEWEST_MISSES = 18, EARLY = 0, MOST_WARM = 0"), 1.02);
}

/// A side's first steps can be slow, while its threads wake and its pages are touched.
#[test]
fn a_side_that_began_slowly_is_used_though_every_step_has_a_head_start() {
    let steps = "GPU_FIXED = 15000, FEWEST_MISSES = 4, EARLY = 1, MOST_WARM = 2";
    for costs in [
        "CPU_EACH = 18000, FIRST_CPU_EACH = 400000, FIRST_LINK_EACH = 55000",
        "CPU_EACH = 60000, FIRST_CPU_EACH = 60000, FIRST_LINK_EACH = 600000",
    ] {
        assert_near_the_best_split(&format!("{steps}, {costs}"), 1.06);
    }
}
