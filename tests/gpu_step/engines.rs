//! The GPU backends as an engine uses them: through the public interface, with default options.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ftgen::measure::CpuHook;
use ftgen::{Backend, DeviceArray, Dtype, Experts, Options, Step, Threads};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::CpuExecutor;
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::driver::Stream;
use ftgen_runtime::gpu::host::Host;
use ftgen_runtime::reference::Sample;
use ftgen_testkit::gpu::{Card, Faults, on_cards};
use ftgen_testkit::layers::{assert_same_bits, model};

use crate::rig::{BACKENDS, Engine, Rig, assert_refused, options, small_layer};

fn load(card: &Card, layer: &LayerSpec, backend: Backend, slots: usize) -> Experts {
    let mut options = Options::default();
    (options.backend, options.slots) = (backend, Some(slots));
    card.load(&model(std::slice::from_ref(layer)), &options)
}

fn forward(experts: &mut Experts, sample: &Sample) -> Vec<f32> {
    let mut y = vec![f32::NAN; sample.x.len()];
    experts.forward(0, &sample.step(), &mut y).unwrap();
    y
}

fn enqueue(experts: &mut Experts, step: &Step, stream: &Stream) -> ftgen::Result<()> {
    let stream = stream.raw() as *mut _;
    // SAFETY: the tests wait for the stream before they drop anything.
    unsafe { experts.start(0, step, stream).and_then(|()| experts.wait(stream)) }
}

/// An AMX processor has a faster path for so many routes an expert, whose bits are not the GPU's.
#[test]
#[ignore = "needs a GPU"]
fn hybrid_has_the_bits_of_gpu_at_64_tokens() {
    let (card, granite) = (Card::hardware(), LayerSpec::uniform("q4_k", [1024, 512, 32, 8]).unwrap());
    let [mut gpu, mut hybrid] = [Backend::Gpu, Backend::Hybrid].map(|backend| load(&card, &granite, backend, 8));
    for sample in (0..20).map(|seed| Sample::new(&granite, 64, seed)) {
        assert_same_bits(&forward(&mut hybrid, &sample), &forward(&mut gpu, &sample), "hybrid");
    }
    let statistics = hybrid.statistics().unwrap();
    assert!(statistics.misses > statistics.fetched, "the CPU took no part: {statistics:?}");
}

#[test]
fn the_cpus_share_of_a_prompt_runs_on_the_engines_threads() {
    let (card, layer, calls) = (Card::emulated("sm_90"), small_layer(), AtomicUsize::new(0));
    let (mut experts, engine) = (load(&card, &layer, Backend::Hybrid, 0), Engine::new(&card, &layer, 70));
    // Expert 11 has one row, and the others many.
    let ids = (0..70 * layer.top_k as i32).map(|route| if route == 0 { 11 } else { route % 8 }).collect();
    let sample = Sample { ids, ..Sample::new(&layer, 70, 1) };
    let team = |_: usize, job: &(dyn Fn() + Sync)| {
        calls.fetch_add(1, Ordering::Relaxed);
        job();
    };
    let mut step = Step::from(engine.step);
    step.threads = Threads::of(&team, 2);
    engine.load(&sample);
    enqueue(&mut experts, &step, &engine.stream).unwrap();
    assert_eq!(calls.load(Ordering::Relaxed), 1);
    assert_same_bits(&engine.output(), &forward(&mut load(&card, &layer, Backend::Hybrid, 0), &sample), "a team");
}

#[test]
fn the_cache_leaves_the_reserve_free() {
    let (card, layers) = (Card::emulated("sm_90"), model(&vec![small_layer(); 4]));
    let record_bytes = layers.layers()[0].bytes_per_expert;
    card.emulator().inject(Faults { memory_limit: Some(512 << 20), ..Faults::default() });
    let mut options = Options::default();
    (options.backend, options.slots) = (Backend::Hybrid, Some(0));
    let free_without_cache = (card.load(&layers, &options), card.device().free_bytes().unwrap()).1;
    (options.backend, options.slots) = (Backend::Auto, None);
    options.reserve_bytes = Some(free_without_cache - 10 * record_bytes - record_bytes / 2);
    let mut experts = card.load(&layers, &options);
    assert_eq!(experts.report().unwrap().gpu.unwrap().slots, [10]);
    assert!(card.device().free_bytes().unwrap() >= options.reserve_bytes.unwrap());
}

on_cards! {
    [cuda_emulated = "sm_90", hip_wave64 = "gfx942"]
    fn routes_may_lie_apart_and_y_may_be_x(card: &Card) {
        let (layer, device) = (small_layer(), card.device());
        for backend in BACKENDS {
            let mut experts = load(card, &layer, backend, 5);
            for tokens in [1, 3, 70] {
                let (sample, engine) = (Sample::new(&layer, tokens, 1), Engine::new(card, &layer, tokens));
                let ids = sample.ids.chunks(4).flat_map(|ids| ids.iter().map(|&id| i64::from(id)).chain([99; 3]));
                let weights = sample.weights.chunks(4).flat_map(|weights| weights.iter().copied().chain([f32::NAN]));
                let ids = device.upload(&ids.collect::<Vec<_>>()).unwrap();
                let weights = device.upload(&weights.collect::<Vec<_>>()).unwrap();
                let mut step = Step::from(engine.step);
                (step.ids, step.ids_stride) = (DeviceArray { address: ids.ptr(), dtype: Dtype::I64 }, 7);
                (step.weights.address, step.weights_stride, step.y) = (weights.ptr(), 5, step.x);
                engine.load(&sample);
                enqueue(&mut experts, &step, &engine.stream).unwrap();
                engine.stream.synchronize().unwrap();
                let (y, expected) = (engine.buffers.x.read().unwrap(), forward(&mut experts, &sample));
                if backend == Backend::Hybrid && tokens > 64 {
                    // A prompt's split follows the timings, and the two sides round differently.
                    let expected: Vec<_> = expected.into_iter().map(f64::from).collect();
                    assert!(ftgen_runtime::reference::Accuracy::of(&y, &expected, 64).meets(Default::default()));
                } else {
                    assert_same_bits(&y, &expected, &format!("{backend}, {tokens} tokens"));
                }
                step.y = step.x.skip(4);
                assert_refused(enqueue(&mut experts, &step, &engine.stream), "x itself");
            }
            assert_eq!(experts.report().unwrap().steps, 6);
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn steps_on_two_streams_are_ordered(card: &Card) {
        let layer = small_layer();
        let [mut cpu, mut hybrid] = [Backend::Cpu, Backend::Hybrid].map(|backend| load(card, &layer, backend, 2));
        // A slow CPU keeps each step open while the next one is enqueued.
        CpuHook::install(hybrid.gpu().unwrap(), |_| std::thread::sleep(std::time::Duration::from_millis(3)));
        let steps: Vec<_> = (0..12).map(|seed| (Sample::new(&layer, 2, seed), Engine::new(card, &layer, 2))).collect();
        steps.iter().for_each(|(sample, engine)| engine.load(sample));
        for (number, (_, engine)) in steps.iter().enumerate() {
            enqueue(&mut hybrid, &engine.step.into(), &steps[number % 2].1.stream).unwrap();
        }
        assert_same_bits(&forward(&mut hybrid, &steps[0].0), &forward(&mut cpu, &steps[0].0), "from the host");
        for (sample, engine) in &steps {
            assert_same_bits(&engine.output(), &forward(&mut cpu, sample), "on a stream");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn two_executors_share_the_hosts_weights_and_threads(card: &Card) {
        let (mut rig, options) = (Rig::small(card), options(Backend::Hybrid, 5));
        let host = Host::new(rig.layers.clone(), Some(CpuExecutor::new(&rig.bundle, &options).unwrap()));
        let mut executors = [0, 1].map(|_| GpuExecutor::sharing(&host, card.device(), &rig.bundle, &options).unwrap());
        for executor in &mut executors {
            rig.assert_serves(executor);
            let report = executor.report().unwrap();
            assert!(Arc::ptr_eq(executor.host(), &host) && report.fallbacks.is_empty() && report.total.fetched > 0, "{report:?}");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn experts_that_are_sent_ahead_do_not_change_a_prompt(card: &Card) {
        let mut options = Options::default();
        (options.backend, options.slots) = (Backend::Offload, Some(3));
        let (layers, sample) = (model(&vec![small_layer(); 3]), Sample::new(&small_layer(), 70, 1));
        let outputs = |order: &[usize]| {
            let (mut experts, mut outputs) = (card.load(&layers, &options), vec![vec![f32::NAN; sample.x.len()]; 3]);
            order.iter().for_each(|&layer| experts.forward(layer, &sample.step(), &mut outputs[layer]).unwrap());
            outputs.concat()
        };
        // Backwards, no layer follows the one that would have sent its experts.
        let expected = outputs(&[2, 1, 0]);
        assert_same_bits(&outputs(&[0, 1, 2]), &expected, "in order");
        assert_same_bits(&outputs(&[0, 0, 1, 0, 2, 1, 2]), &expected, "to and fro");
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn short_steps_can_run_on_the_engines_threads_too(card: &Card) {
        let (layer, calls, caller) = (small_layer(), AtomicUsize::new(0), std::thread::current().id());
        let team = |threads: usize, job: &(dyn Fn() + Sync)| {
            assert_eq!(std::thread::current().id(), caller);
            calls.fetch_add(1, Ordering::Relaxed);
            std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(job))));
        };
        let take_turns = |experts: &mut Experts| experts.cards().unwrap().all().unwrap()[0].take_turns().unwrap();
        assert!(!take_turns(&mut load(card, &layer, Backend::Offload, 4)));
        let mut resident = load(card, &layer, Backend::Gpu, 0);
        for (slots, tokens) in [(0, 1), (4, 1), (4, 3), (layer.experts, 1)] {
            let (mut experts, engine) = (load(card, &layer, Backend::Hybrid, slots), Engine::new(card, &layer, tokens));
            let mut step = Step::from(engine.step);
            step.threads = Threads::of(&team, 3);
            // Our own thread serves the first step.
            forward(&mut experts, &Sample::new(&layer, tokens, 9));
            assert!(take_turns(&mut experts));
            for sample in (0..6).map(|seed| Sample::new(&layer, tokens, seed / 2)) {
                engine.load(&sample);
                enqueue(&mut experts, &step, &engine.stream).unwrap();
                assert_same_bits(&engine.output(), &forward(&mut resident, &sample), &format!("{slots} slots"));
            }
            assert_eq!(calls.swap(0, Ordering::Relaxed) > 0, slots < layer.experts);
            assert_refused(engine.stream.capture(|| enqueue(&mut experts, &step, &engine.stream)), "cannot be captured");
        }
    }
}
