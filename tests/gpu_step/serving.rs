//! What shows only over many steps, or with large arrays.

use std::time::Duration;

use ftgen::measure::CpuHook;
use ftgen_formats::{LayerSpec, RecordLayout};
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::cache::{CachedLayer, Ensure, Fetch, SlotCache, Source};
use ftgen_runtime::gpu::step::StepKernels;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::{Backend, HostStep, Wait};
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::assert_same_bits;

use crate::rig::{Engine, Rig, options, problem, small_layer};

/// The share of the misses that is fetched in each phase: (steps, the CPU's extra time for each).
fn fetch_shares<const N: usize>(rig: &Rig, slots: usize, phases: [(u64, Duration); N]) -> [f64; N] {
    let mut options = options(Backend::Hybrid, slots);
    (options.fetch_fraction, options.threads) = (None, None);
    let mut executor = rig.executor(&GpuExecutor::cpu_options(&options).unwrap()).unwrap();
    let (token, routing) = (rig.sample(0, 1, 0), LayerSpec { hidden: 1, ..rig.layers[0].spec.clone() });
    let mut y = vec![0.0; token.x.len()];
    let hook = CpuHook::install(&executor, |_| {});
    phases.map(|(steps, delay)| {
        hook.replace(move |_| std::thread::sleep(delay));
        let before = executor.report().unwrap().total;
        for seed in 0..steps {
            let step = HostStep { ids: &Sample::new(&routing, 1, seed).ids, ..token.step() };
            executor.run_host(seed as usize % rig.layers.len(), &step, &mut y).unwrap();
        }
        executor.report().unwrap().total.since(&before).fetch_share().unwrap()
    })
}

/// The emulated GPU is so slow that the CPU is the better side, until it takes a tenth of a second a step.
#[test]
fn the_split_leaves_a_cpu_that_has_become_slow() {
    let (card, slow) = (Card::emulated("sm_90"), Duration::from_millis(100));
    let [before, _, after] = fetch_shares(&Rig::small(&card), 6, [(30, Duration::ZERO), (50, slow), (30, slow)]);
    assert!(before < 0.8 && after > 0.9, "{before} {after}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_split_returns_to_a_cpu_that_has_recovered() {
    let (card, fast, slow) = (Card::hardware(), Duration::ZERO, Duration::from_millis(2));
    let rig = Rig::new(&card, &[LayerSpec::uniform("nvfp4", [2048, 512, 256, 8]).unwrap()]);
    let shares = fetch_shares(&rig, 64, [(500, fast), (50, slow), (500, slow), (5000, fast), (500, fast)]);
    assert!(shares[0] < 0.9 && shares[2] > 0.98 && shares[4] < 0.9, "{shares:?}");
}

#[test]
fn an_idle_executor_sleeps() {
    // The nanoseconds that each serving thread of this process has run.
    let run_times = || -> std::collections::HashMap<_, u64> {
        let time = |task: std::path::PathBuf| {
            let read = |name| std::fs::read_to_string(task.join(name)).ok();
            let time = read("schedstat")?.split(' ').next()?.parse().ok()?;
            read("comm")?.starts_with("idle-probe").then_some((task, time))
        };
        std::fs::read_dir("/proc/self/task").unwrap().filter_map(|task| time(task.ok()?.path())).collect()
    };
    let card = Card::emulated("sm_90");
    let mut rig = Rig::small(&card);
    let mut executor = rig.executor(&options(Backend::Hybrid, 0)).unwrap();
    CpuHook::install(&executor, |_| std::fs::write("/proc/thread-self/comm", "idle-probe").unwrap());
    rig.assert_serves(&mut executor);
    std::thread::sleep(Duration::from_millis(600));
    let before: u64 = run_times().values().sum();
    std::thread::sleep(Duration::from_secs(1));
    let after = run_times();
    assert!(after.len() == 1 && after.values().sum::<u64>() - before < 30_000_000, "{before} {after:?}");
    rig.assert_serves(&mut executor);
}

/// The emulator's device memory is touched when it is allocated, so only the host's side is large here.
#[test]
fn fetch_reaches_records_above_4_gib() {
    const RECORD_BYTES: usize = 2 << 20;
    const EXPERTS: usize = 2100;
    let card = Card::emulated("sm_90");
    let problem = problem(&LayerSpec { experts: EXPERTS, ..small_layer() });
    let bundle = card.bundle(&card.keys(&[ftgen_codegen::Family::GpuStep], &problem));
    let kernels = StepKernels::new(card.device(), &bundle, &problem).unwrap();
    let file = tempfile::tempfile().unwrap();
    file.set_len((EXPERTS * RECORD_BYTES) as u64).unwrap();
    // SAFETY: nothing else has the file.
    let mut host = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    host[(EXPERTS - 1) * RECORD_BYTES..].fill(7);

    let layer = CachedLayer { experts: EXPERTS, owned: 0..EXPERTS, pool: 0, record_bytes: RECORD_BYTES };
    let mut cache = SlotCache::new(&kernels, Default::default(), vec![layer], 4).unwrap();
    cache.assign(0, 1, &[]).unwrap();
    let engine = Engine::new(&card, &small_layer(), 1);
    engine.buffers.ids.write(0, &[EXPERTS as i32 - 1; 4]).unwrap();
    // SAFETY: the mapping outlives the registration, and both the wait.
    unsafe {
        let pinned = card.device().register(&host).unwrap();
        cache.ensure(&engine.stream, 0, &engine.step, &Ensure::new(Fetch::ALL)).unwrap();
        cache.fetch(&engine.stream, 0, Source::Records(pinned.ptr()), 0).unwrap();
        engine.stream.synchronize().unwrap();
    }
    assert!(cache.pools[0].records.read::<u8>().unwrap() == vec![7; RECORD_BYTES]);
}

#[test]
#[ignore = "needs a GPU"]
fn slots_above_4_gib_work() {
    let card = Card::hardware();
    let spec = LayerSpec::uniform("q8_0", [4096, 2048, 176, 2]).unwrap();
    assert!(170 * RecordLayout::new(&spec).bytes > 1 << 32);
    let mut rig = Rig::with_records(&card, vec![ftgen::measure::synthetic_records(&spec, 0, 3).unwrap()]);
    let mut executor = rig.executor(&options(Backend::Offload, 170)).unwrap();
    // The cache starts with expert 0 in its last slot, and without expert 175.
    rig.assert_runs(&mut executor, 0, &Sample { ids: vec![0, 175], ..rig.sample(0, 1, 0) });
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_may_have_65536_routes() {
    let card = Card::hardware();
    let mut rig = Rig::small(&card);
    for backend in crate::rig::BACKENDS {
        let mut options = options(backend, 8);
        options.max_decode_tokens = 4096;
        rig.assert_runs(&mut rig.executor(&options).unwrap(), 0, &rig.sample(0, 16_384, 0));
    }
}

/// A hundred graphs, each of a token of its own, are replayed back to back, and every output is compared with the CPU's.
fn soak(card: &Card, replays: usize, wait: Wait) {
    const ROUND: usize = 100;
    let spec = small_layer();
    let mut rig = Rig::new(card, std::slice::from_ref(&spec));
    let mut options = options(Backend::Hybrid, 5);
    options.wait = wait;
    let mut executor = rig.executor(&options).unwrap();
    let mut engine = Engine::new(card, &spec, ROUND);
    let all = engine.step;
    let capture = |token| {
        engine.step = all.chunk(token..token + 1, spec.hidden);
        engine.capture(&mut executor, 0).unwrap()
    };
    let graphs: Vec<_> = (0..ROUND).map(capture).collect();
    let mut sample = rig.sample(0, ROUND, 0);
    for round in 0..replays / ROUND {
        sample.ids = Sample::new(&LayerSpec { hidden: 1, ..spec.clone() }, ROUND, round as u64).ids;
        sample.x.rotate_left(1);
        engine.load(&sample);
        // SAFETY: each round waits.
        graphs.iter().for_each(|graph| unsafe { engine.stream.replay(graph) }.unwrap());
        let y = engine.output();
        assert_same_bits(&y, &rig.on_cpu(0, &sample), &format!("round {round}"));
    }
    executor.check().unwrap();
    assert_eq!(executor.report().unwrap().total.calls, replays as u64);
}

#[test]
#[ignore = "needs a GPU"]
fn soak_with_stream_waits() {
    soak(&Card::hardware(), 100_000, Wait::Stream);
}

#[test]
#[ignore = "needs a GPU"]
fn soak_with_a_polling_kernel() {
    soak(&Card::hardware(), 100_000, Wait::Spin);
}
