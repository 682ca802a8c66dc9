//! The model behind the self-tuning split, against two sides whose costs are known.

use ftgen_codegen::{Family, Schedule, generate};
use ftgen_runtime::gpu::driver::Launch;
use ftgen_testkit::gpu::Card;

use crate::rig::{problem, small_layer};

/// Runs steps of 18 to 24 misses in made-up time. It writes what the last half took, and what the best splits would have.
/// Block 0 is told which side ended last, as with a combine that polls.
const SIMULATION: &str = r#"
KERNEL(WARP) void simulate(float* all) {
    float* totals = all + 2 * blockIdx.x;
    const float link_each = 55000, gpu_fixed = 100000, cpu_each = 23000, handshake = 12000;
    Balance b = {};
    b.link_each = 80000, b.cpu_each = 44000, b.cpu_fixed = b.gpu_fixed = 9000;
    HeadStart head = {};
    u32 random = 1;
    const auto draw = [&](u32 count) { return ((random = random * 1664525 + 1013904223) >> 16) % count; };
    for (u32 step = 0; step < 2000 && threadIdx.x == 0; step++) {
        const u32 misses = 18 + draw(7), fetches = balanced_fetches(b, head, misses, misses);
        const float slowness = 1 + draw(100) / 2000.0f;
        const auto gpu = [&](u32 fetches) { return gpu_fixed + fetches * link_each; };
        const auto cpu = [&](u32 fetches) { return handshake + (misses - fetches) * cpu_each * slowness; };
        const float took = fmaxf(gpu(fetches), cpu(fetches));
        b.fetches = fetches, b.cpu_experts = misses - fetches, b.fetched = fetches * link_each, b.forgone = 0;
        const Last last = blockIdx.x ? Last::Unknown : took == gpu(fetches) ? Last::Gpu : Last::Cpu;
        learn(b, head, Answer{0, u32(cpu(fetches) - handshake), 0}, took, last);
        float best = took;
        for (u32 other = 0; other < misses; other++) best = fminf(best, fmaxf(gpu(other), cpu(other)));
        if (step >= 1000) totals[0] += took, totals[1] += best;
    }
}
"#;

#[test]
fn a_link_that_ends_last_is_not_given_more_and_more() {
    let card = Card::emulated("sm_90");
    let key = card.keys(&[Family::GpuStep], &problem(&small_layer())).remove(0);
    let source = generate(&key, &Schedule::default()).unwrap().source + SIMULATION;
    let simulate = card.device().module(&source, None).unwrap().function("simulate").unwrap();
    let (stream, totals) = (card.device().stream().unwrap(), card.device().zeroed(16).unwrap());
    // SAFETY: the kernel writes four floats, and the buffer outlives the wait.
    unsafe { stream.launch(&simulate, Launch::new(2, 32), &totals.ptr()) }.unwrap();
    stream.synchronize().unwrap();
    let totals = totals.read::<f32>().unwrap();
    assert!(totals[1] > 0.0 && totals[0] < 1.02 * totals[1] && totals[2] < 1.02 * totals[3], "{totals:?}");
}
