//! Drivers and workers that fail: a slower right answer or a clear refusal, and never a hang.

use std::sync::mpsc;
use std::time::Duration;

use ftgen::measure::CpuHook;
use ftgen_runtime::gpu::cache::sizing::CacheSize;
use ftgen_runtime::gpu::{GpuExecutor, GpuReport};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::{Backend, Wait};
use ftgen_testkit::gpu::{Card, Faults, on_cards};
use ftgen_testkit::layers::assert_same_bits;

use crate::rig::{BACKENDS, Engine, Rig, assert_refused, options, small_layer};

/// Serves on a faulty card, directly and, where the executor allows it, from a graph.
fn serve_despite(faults: Faults, backend: Backend) -> GpuReport {
    let card = Card::emulated("sm_90");
    card.emulator().inject(faults);
    let mut rig = Rig::small(&card);
    let mut options = options(backend, 5);
    options.wait = Wait::Stream;
    let (mut executor, engine) = (rig.executor(&options).unwrap(), Engine::new(&card, &small_layer(), 2));
    rig.assert_serves(&mut executor);
    let (report, graph) = (executor.report().unwrap(), engine.capture(&mut executor, 2));
    if report.capturable {
        for sample in [0, 1].map(|seed| rig.sample(2, 2, seed)) {
            assert_same_bits(&engine.replay(graph.as_ref().unwrap(), &sample), &rig.on_cpu(2, &sample), "a replay");
        }
    } else {
        assert_refused(graph, "cannot be captured");
    }
    report
}

#[track_caller]
fn assert_reported(report: &GpuReport, reason: &str) {
    assert!(report.fallbacks.iter().any(|fallback| fallback.contains(reason)), "{reason:?} is not in {report:?}");
}

#[test]
fn a_kernel_polls_where_streams_cannot_wait() {
    let missing = Faults { no_stream_memory_operations: true, ..Faults::default() };
    for faults in [missing, Faults { uncaptured_memory_operations: true, ..Faults::default() }] {
        let report = serve_despite(faults, Backend::Hybrid);
        assert_eq!((report.wait, report.capturable), (Some(Wait::Spin), true));
        assert_reported(&report, "`stream` wait failed");
    }
}

#[test]
fn steps_run_uncaptured_where_replays_are_stale() {
    for backend in BACKENDS {
        let report = serve_despite(Faults { stale_replay: true, ..Faults::default() }, backend);
        assert!(!report.capturable);
        assert_reported(&report, "under graph replay (run 2 gave a wrong result)");
    }
}

#[test]
fn layers_past_the_pin_quota_are_staged_or_run_on_the_cpu() {
    let layer_bytes = 12 * ftgen_formats::RecordLayout::new(&small_layer()).bytes;
    // Of a quota of two layers, one is left to the engine.
    for (quota, layers) in [(0, 0), (2, 1)] {
        let faults = Faults { pin_limit: Some(quota * layer_bytes + 100), ..Faults::default() };
        let hybrid = serve_despite(faults.clone(), Backend::Hybrid);
        assert_reported(&hybrid, &format!("{} of 3 layers are not pinned, so their misses run on the CPU", 3 - layers));
        assert_eq!((hybrid.pinned_bytes, hybrid.layers[2].fetched), (layers * layer_bytes, 0));
        let offload = serve_despite(faults, Backend::Offload);
        assert_reported(&offload, "staging buffer");
        assert_eq!(offload.fetch_share, Some(1.0));
    }
}

#[test]
fn copies_that_move_nothing_are_found_at_start_up() {
    for backend in [Backend::Offload, Backend::Hybrid] {
        assert_reported(&serve_despite(Faults { dropped_copies: true, ..Faults::default() }, backend), "other bytes");
    }
}

#[test]
fn a_failed_launch_names_its_kernel_and_ends_the_executor() {
    for kernel in ["ensure", "fetch", "gate_up", "combine"] {
        let card = Card::emulated("sm_90");
        let rig = Rig::small(&card);
        let (mut executor, sample) = (rig.executor(&options(Backend::Hybrid, 5)).unwrap(), rig.sample(0, 1, 0));
        card.emulator().inject(Faults { failing_launch: Some(kernel.into()), ..Faults::default() });
        assert_refused(executor.run_host(0, &sample.step(), &mut [0.0; 64]), &format!("launching {kernel}"));
        card.emulator().inject(Faults::default());
        assert_refused(executor.run_host(0, &sample.step(), &mut [0.0; 64]), "abandoned");
    }
}

#[test]
fn a_cache_that_does_not_fit_is_refused_and_can_shrink_again() {
    let card = Card::emulated("sm_90");
    let mut rig = Rig::small(&card);
    let mut executor = rig.executor(&options(Backend::Offload, 5)).unwrap();
    rig.assert_serves(&mut executor);
    let used = card.device().info().memory_bytes - card.device().free_bytes().unwrap();
    card.emulator().inject(Faults { memory_limit: Some(used + 16_384), ..Faults::default() });
    assert_refused(executor.resize(CacheSize::Slots(36)), "does not fit");
    assert_refused(executor.run_host(0, &rig.sample(0, 1, 0).step(), &mut [0.0; 64]), "no slots");
    executor.resize(CacheSize::Slots(4)).unwrap();
    rig.assert_serves(&mut executor);
}

#[test]
fn kernels_for_another_card_are_refused_at_load() {
    let (older, newer) = (Card::emulated("sm_75"), Card::emulated("sm_90"));
    let rig = Rig { card: &older, ..Rig::small(&newer) };
    BACKENDS.into_iter().for_each(|backend| assert_refused(rig.executor(&options(backend, 5)), "another processor"));
}

#[test]
fn misuse_is_refused() {
    let card = Card::emulated("sm_90");
    let rig = Rig::small(&card);
    let (mut executor, engine) =
        (rig.executor(&options(Backend::Gpu, 0)).unwrap(), Engine::new(&card, &small_layer(), 1));
    engine.load(&rig.sample(0, 1, 0));
    assert_refused(engine.enqueue(&mut executor, 3), "no layer 3");
    assert_refused(executor.resize(CacheSize::Slots(1)), "no cache");
    // SAFETY: the wait follows.
    unsafe {
        assert_refused(executor.finish(&engine.stream), "no step");
        executor.submit(0, &engine.step, &engine.stream).unwrap();
        assert_refused(executor.submit(0, &engine.step, &engine.stream), "not finished");
    }
    engine.stream.synchronize().unwrap();
    let mut options = options(Backend::Hybrid, 1);
    assert_refused(GpuExecutor::new(card.device(), &rig.bundle, rig.layers.clone(), None, &options), "CPU kernels");
    options.fetch_fraction = Some(f32::NAN);
    assert_refused(rig.executor(&options), "fetch fraction");
}

#[test]
fn a_worker_that_dies_in_the_callers_turn_spoils_its_tokens_too() {
    let card = Card::emulated("sm_90");
    let rig = Rig::small(&card);
    let (mut executor, engine) =
        (rig.executor(&options(Backend::Hybrid, 0)).unwrap(), Engine::new(&card, &small_layer(), 1));
    assert!(executor.take_turns().unwrap());
    CpuHook::install(&executor, |_| panic!("a planted fault"));
    engine.load(&rig.sample(0, 1, 0));
    engine.enqueue(&mut executor, 0).unwrap();
    assert!(engine.output().iter().all(|y| y.is_nan()));
    assert_refused(engine.enqueue(&mut executor, 0), "a planted fault");
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn a_dead_or_stalled_worker_releases_the_stream(card: &Card) {
        let mut rig = Rig::small(card);
        for (&wait, stalls) in Wait::ALL.iter().flat_map(|wait| [(wait, false), (wait, true)]) {
            let mut options = options(Backend::Hybrid, 0);
            (options.wait, options.deadline_ms) = (wait, if stalls { 400 } else { 10_000 });
            let (mut executor, engine) = (rig.executor(&options).unwrap(), Engine::new(card, &small_layer(), 2));
            // The rows of this step stay in the mailbox, and would pass for the next one's.
            let sample = Sample { ids: vec![1, 2, 3, 4, -1, -1, -1, -1], ..rig.sample(0, 2, 0) };
            rig.assert_runs(&mut executor, 0, &sample);
            let graph = (wait != Wait::Host).then(|| engine.capture(&mut executor, 0).unwrap());

            let (release, released) = mpsc::channel::<()>();
            let hook = move |_: Duration| if stalls { _ = released.recv() } else { panic!("a planted fault") };
            CpuHook::install(&executor, hook);
            engine.load(&sample);
            engine.enqueue(&mut executor, 0).unwrap();
            let spoiled = |y: Vec<f32>| y[..64].iter().all(|y| y.is_nan()) && y[64..] == [0.0; 64];
            assert!(spoiled(engine.output()), "{wait}");
            let cause = if stalls { "within 400ms" } else { "a planted fault" };
            assert_refused(executor.check(), cause);

            // A late answer changes nothing, and a graph, which cannot be refused, no longer waits.
            drop(release);
            assert!(graph.is_none_or(|graph| spoiled(engine.replay(&graph, &sample))), "{wait}");
            assert_refused(engine.enqueue(&mut executor, 0), cause);
            assert_reported(&executor.report().unwrap(), cause);
        }
    }
}
