//! Looking ahead changes no bit, whatever is guessed and whenever it arrives.

use std::time::Duration;

use ftgen::{Backend, LookAheadReport, Options};
use ftgen_checkpoint::Router;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::driver::Graph;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::{DeviceArray, Dtype};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::assert_same_bits;

use crate::rig::{Engine, Rig, assert_refused, options, small_layer};

const LAYERS: usize = 3;
const CACHED: [Backend; 2] = [Backend::Offload, Backend::Hybrid];

/// Longer than a sleeping thread's longest nap.
fn attend() {
    std::thread::sleep(Duration::from_millis(6));
}

fn report(executor: &GpuExecutor) -> LookAheadReport {
    executor.report().unwrap().look_ahead.unwrap()
}

fn random_router(spec: &LayerSpec, seed: u64) -> Router {
    let values = |count: usize| Sample::new(&LayerSpec { hidden: count, ..spec.clone() }, 1, seed).x;
    let (bias, selection_bias) = (values(spec.experts), values(2 * spec.experts).split_off(spec.experts));
    let selection_bias = selection_bias.iter().map(|bias| bias / 4.0).filter(|_| seed % 2 == 1).collect();
    Router::new(
        &Vec::from_iter(values(spec.experts * spec.hidden).iter().map(|weight| weight / 8.0)),
        bias,
        selection_bias,
    )
}

/// An executor with routers, whose layers all get one input. Its routes are then what the routers choose, or random.
struct Routed<'a> {
    rig: Rig<'a>,
    routers: Vec<Router>,
    executor: GpuExecutor,
    seed: u64,
    attends_on_gpu: bool,
}

impl<'a> Routed<'a> {
    fn new(card: &'a Card, spec: &LayerSpec, options: &Options) -> Self {
        let rig = Rig::new(card, &vec![spec.clone(); LAYERS]);
        let routers: Vec<_> = (0..LAYERS as u64).map(|seed| random_router(spec, seed)).collect();
        let mut executor = rig.executor(options).unwrap();
        routers.iter().enumerate().for_each(|(layer, router)| executor.set_router(layer, router).unwrap());
        Self { rig, routers, executor, seed: 0, attends_on_gpu: false }
    }

    fn run(&mut self, passes: usize, tokens: usize, follows_routers: bool) {
        for _ in 0..passes {
            self.seed += LAYERS as u64;
            let mut sample = self.rig.sample(0, tokens, self.seed);
            for (layer, router) in self.routers.iter().enumerate() {
                let LayerSpec { hidden, top_k, .. } = self.rig.layers[layer].spec;
                sample.ids = match follows_routers {
                    true => sample.x.chunks(hidden).flat_map(|x| router.choose(x, top_k)).collect(),
                    false => self.rig.sample(layer, tokens, self.seed + layer as u64).ids,
                };
                if self.attends_on_gpu {
                    assert_runs_behind_attention(&mut self.rig, &mut self.executor, layer, &sample);
                } else {
                    self.rig.assert_runs(&mut self.executor, layer, &sample);
                    attend();
                }
            }
        }
    }
}

/// As with a real engine, the host comes to the step while the GPU is still in its attention.
fn assert_runs_behind_attention(rig: &mut Rig, executor: &mut GpuExecutor, layer: usize, sample: &Sample) {
    let spec = &rig.layers[layer].spec;
    let engine = Engine::new(rig.card, spec, sample.x.len() / spec.hidden);
    engine.load(sample);
    executor.linger(&engine.stream, Duration::from_millis(20)).unwrap();
    engine.enqueue(executor, layer).unwrap();
    assert_same_bits(&engine.output(), &rig.on_cpu(layer, sample), "taking turns");
}

on_cards! {
    fn the_device_guesses_as_the_host_does_and_the_misses_come_early(card: &Card) {
        for (backend, tokens) in [(Backend::Offload, 1), (Backend::Hybrid, 1), (Backend::Hybrid, 3)] {
            let mut routed = Routed::new(card, &small_layer(), &options(backend, 12));
            routed.run(8, tokens, true);
            let report = report(&routed.executor);
            assert!(report.routers == LAYERS && report.routed >= 40 && report.recall().unwrap() > 0.97, "{report:?}");
            assert!(report.fetched_early > 0.2 * report.missing as f64, "{report:?}");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn what_the_link_has_no_room_for_is_warmed(card: &Card) {
        let spec = LayerSpec { experts: 40, top_k: 16, ..small_layer() };
        for slots in [0, 20] {
            let mut routed = Routed::new(card, &spec, &options(Backend::Hybrid, slots));
            routed.run(6, 1, true);
            let report = report(&routed.executor);
            assert!(report.warmed > 20 && (slots > 0 || report.fetched_early == 0.0), "{report:?}");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn it_looks_ahead_and_learns_while_taking_turns_with_the_engine(card: &Card) {
        let spec = LayerSpec { experts: 40, top_k: 16, ..small_layer() };
        for (slots, tokens) in [(0, 1), (40, 1), (40, 6)] {
            let mut routed = Routed::new(card, &spec, &options(Backend::Hybrid, slots));
            assert!(routed.executor.take_turns().unwrap());
            routed.attends_on_gpu = true;
            routed.run(6, tokens, true);
            let (ahead, total) = (report(&routed.executor), routed.executor.report().unwrap().total);
            assert!((slots > 0 || ahead.warmed > 20) && total.missing > total.fetched, "{ahead:?} {total:?}");
            assert_eq!(total.fetched > 0, slots > 0, "{total:?}");
            // Six tokens are two chunks. A real GPU leaves no idle time between them, so looking ahead may stop.
            if tokens == 1 || card.is_emulated() {
                assert_eq!(ahead.fetched_early > 0.0, slots > 0, "{ahead:?}");
            }
            // Here the host comes late, and may send a forecast while its step runs. That must be right all the same.
            routed.attends_on_gpu = false;
            routed.run(3, tokens, true);
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn it_stops_while_the_guesses_are_wrong_and_starts_again(card: &Card) {
        let spec = LayerSpec { experts: 64, ..small_layer() };
        let mut routed = Routed::new(card, &spec, &options(Backend::Offload, 12));
        let mut phase = |passes, follows_routers| {
            let before = report(&routed.executor);
            routed.run(passes, 1, follows_routers);
            let after = report(&routed.executor);
            (after.routed - before.routed, after.fetched_early - before.fetched_early)
        };
        let [_, wrong, _, right] = [(15, false), (13, false), (30, true), (5, true)].map(|(n, follows)| phase(n, follows));
        // Two of the 26 steps that could have guesses are probes.
        assert_eq!(wrong, (2 * 4, 0.0));
        assert!(right.0 == 10 * 4 && right.1 > 0.0, "{right:?}");
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn an_engine_may_guess_anything(card: &Card) {
        let mut rig = Rig::small(card);
        for backend in CACHED {
            let mut executor = rig.executor(&options(backend, 9)).unwrap();
            for seed in 0..30 {
                let (layer, sample) = (seed % LAYERS, rig.sample(0, 1, seed as u64));
                let rubbish = [-1, 12, i32::MAX, i32::MIN, 3, 3].into_iter().chain((0..60).map(|id| id % 12));
                let guesses: Vec<_> = if seed % 4 == 3 { rubbish.collect() } else { sample.ids.clone() };
                executor.prefetch_host(if seed % 7 == 6 { 0 } else { layer }, &guesses).unwrap();
                // Some steps find their guesses on the way.
                (seed % 5 != 4).then(attend);
                rig.assert_runs(&mut executor, layer, &sample);
            }
            assert!(report(&executor).fetched_early > 0.0);
            assert_refused(executor.prefetch_host(LAYERS, &[0]), "no layer");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn the_cache_refills_while_the_cpu_takes_every_miss(card: &Card) {
        let mut rig = Rig::small(card);
        let mut options = options(Backend::Hybrid, 18);
        options.fetch_fraction = None;
        let mut executor = rig.executor(&options).unwrap();
        // The split then expects nothing of the link. The cache starts with each layer's first six experts.
        for step in 0..16 * LAYERS {
            let sample = Sample { ids: [[6, 7, 8, -1], [9, 10, 11, -1]][step % 2].into(), ..rig.sample(0, 1, 0) };
            executor.start_split(0.0).unwrap();
            rig.assert_runs(&mut executor, step % LAYERS, &sample);
            attend();
        }
        assert!(report(&executor).refills >= 6, "{:?}", report(&executor));
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    /// The two sides round a float format differently, so this needs the same side for every expert.
    fn guesses_do_not_move_a_fixed_split(card: &Card) {
        let spec = LayerSpec::uniform("fp8_e4m3", [64, 32, 12, 4]).unwrap();
        let rig = Rig::new(card, &vec![spec; LAYERS]);
        let [ahead, plain] = [true, false].map(|look_ahead| {
            let mut options = options(Backend::Hybrid, 9);
            options.look_ahead = look_ahead;
            let (mut executor, mut all) = (rig.executor(&options).unwrap(), vec![f32::NAN; 24 * 64]);
            for (seed, y) in all.chunks_mut(64).enumerate() {
                let (layer, sample) = (seed % LAYERS, rig.sample(0, 1, seed as u64));
                executor.prefetch_host(layer, &sample.ids[2..]).unwrap();
                attend();
                executor.run_host(layer, &sample.step(), y).unwrap();
            }
            assert!(!look_ahead || report(&executor).fetched_early > 0.0);
            all
        });
        assert_same_bits(&ahead, &plain, "with and without guesses");
    }
}

#[test]
fn the_option_turns_it_off() {
    let (card, mut options) = (Card::emulated("sm_90"), options(Backend::Hybrid, 9));
    options.look_ahead = false;
    let mut routed = Routed::new(&card, &small_layer(), &options);
    routed.executor.prefetch_host(0, &[1]).unwrap();
    routed.run(1, 1, true);
    assert!(routed.executor.report().unwrap().look_ahead.is_none());
}

/// Graphs of one step each are replayed back to back. A step's guesses are right, wrong, out of range or its router's,
/// and the gap before it is too short for them, long enough, or in between.
fn soak(card: &Card, spec: &LayerSpec, backend: Backend, replays: usize, round: usize) -> LookAheadReport {
    let mut options = options(backend, 3 * spec.top_k);
    (options.fetch_fraction, options.threads) = (None, Some(if card.is_emulated() { 2 } else { 6 }));
    let Routed { mut rig, mut executor, .. } = Routed::new(card, spec, &options);
    let (mut engine, guesses) = (Engine::new(card, spec, round), card.device().zeroed(4 * round * spec.top_k).unwrap());
    let all = engine.step;
    let capture = |token: usize| -> Graph {
        engine.step = all.chunk(token..token + 1, spec.hidden);
        let (layer, ids) =
            (token % LAYERS, DeviceArray { address: guesses.at(4 * token * spec.top_k), dtype: Dtype::I32 });
        let graph = engine.stream.capture(|| {
            // SAFETY: the guesses outlive the replays.
            (layer != 1).then(|| unsafe { executor.prefetch(layer, ids, spec.top_k, &engine.stream) }).transpose()?;
            executor.linger(&engine.stream, Duration::from_micros([40, 25, 60, 30, 45][token % 5]))?;
            engine.enqueue(&mut executor, layer)
        });
        graph.unwrap()
    };
    let graphs: Vec<_> = (0..round).map(capture).collect();
    let mut sample = rig.sample(0, round, 0);
    for seed in 0..(replays / round) as u64 {
        sample.ids = Sample::new(&LayerSpec { hidden: 1, ..spec.clone() }, round, seed).ids;
        sample.x.rotate_left(1);
        let guess = |(route, &id): (usize, &i32)| [id, id, id, id, id ^ 1, id + 5000, -7][(route + seed as usize) % 7];
        guesses.write(0, &Vec::from_iter(sample.ids.iter().enumerate().map(guess))).unwrap();
        engine.load(&sample);
        // SAFETY: each round waits.
        graphs.iter().for_each(|graph| unsafe { engine.stream.replay(graph) }.unwrap());
        let y = engine.output();
        for layer in 0..LAYERS {
            let own = |y: &[f32]| Vec::from_iter(y.chunks(spec.hidden).skip(layer).step_by(LAYERS).flatten().copied());
            assert_same_bits(&own(&y), &own(&rig.on_cpu(layer, &sample)), &format!("round {seed}"));
        }
    }
    executor.check().unwrap();
    report(&executor)
}

#[test]
fn graphs_look_ahead_too() {
    for backend in CACHED {
        assert!(soak(&Card::emulated("sm_90"), &small_layer(), backend, 60, 15).recalled > 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn soak_with_guesses() {
    // A record takes the link some 10 µs, so steps meet every state of its arrival.
    let spec = LayerSpec::uniform("q4_0", [1024, 256, 16, 4]).unwrap();
    for backend in CACHED {
        let report = soak(&Card::hardware(), &spec, backend, 100_080, 120);
        assert!(report.fetched_early > 1000.0, "{report:?}");
    }
}
