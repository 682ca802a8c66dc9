//! Every backend gives the CPU's bits, whatever its cache holds.

use ftgen_codegen::Family;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::cache::sizing::CacheSize;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, DeviceArray, DeviceStep, Dtype, Policy, Pools, Precision, Wait};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{assert_accurate, assert_same_bits};
use half::{bf16, f16};

use crate::rig::{BACKENDS, Engine, Rig, assert_refused, options, problem, small_layer};

on_cards! {
    fn agree_with_the_cpu(card: &Card) {
        let mut rig = Rig::small(card);
        // No slots, fewer than a token needs, some, and all.
        for (backend, slots) in BACKENDS.into_iter().flat_map(|backend| [0, 3, 14, 36].map(|slots| (backend, slots))) {
            let mut executor = rig.executor(&options(backend, slots)).unwrap();
            rig.assert_serves(&mut executor);
            let sample = rig.sample(1, 2, 9).with_outliers(&small_layer());
            let y = rig.assert_runs(&mut executor, 1, &sample);
            assert_accurate(&y, &rig.layers[1], &sample.step(), Precision::Fast, backend.name());

            let report = executor.report().unwrap();
            let shares = match (backend, slots) {
                (Backend::Gpu, _) | (_, 36) => None,
                (Backend::Offload, _) => Some(1.0..=1.0),
                (_, 0) => Some(0.0..=0.0),
                _ => Some(0.1..=0.7),
            };
            assert_eq!(report.fetch_share.is_some(), shares.is_some(), "{report:?}");
            assert!(shares.is_none_or(|shares| shares.contains(&report.fetch_share.unwrap())), "{report:?}");
            assert_eq!(report.fallbacks.len(), usize::from((backend, slots) == (Backend::Offload, 0)), "{report:?}");
        }
    }
}

macro_rules! on_cuda {
    ($($(#[$meta:meta])* fn $name:ident($card:ident) $body:block)*) => {$(
        on_cards! { [cuda_emulated = "sm_90"] $(#[$meta])* fn $name($card: &Card) $body }
    )*};
}

on_cuda! {
    fn every_way_to_wait_and_to_split_works(card) {
        let mut rig = Rig::small(card);
        for (&wait, policy) in Wait::ALL.iter().zip([Policy::Lru, Policy::Decayed, Policy::Lru]) {
            let mut options = options(Backend::Hybrid, 10);
            (options.wait, options.policy, options.fetch_fraction) = (wait, policy, None);
            let mut executor = rig.executor(&options).unwrap();
            rig.assert_serves(&mut executor);
            let report = executor.report().unwrap();
            assert_eq!((report.wait, report.capturable), (Some(wait), wait != Wait::Host), "{report:?}");
        }
    }

    fn layers_of_different_kinds_have_their_own_pools(card) {
        let other = LayerSpec::uniform("q4_0", [96, 64, 6, 2]).unwrap();
        let mut rig = Rig::new(card, &[small_layer(), other, small_layer()]);
        for (pools, slots) in [(Pools::PerLayout, vec![10, 4]), (Pools::PerLayer, vec![5, 4, 5])] {
            let mut options = options(Backend::Hybrid, 14);
            options.pools = pools;
            let mut executor = rig.executor(&options).unwrap();
            rig.assert_serves(&mut executor);
            assert_eq!(executor.report().unwrap().slots, slots);
        }
    }

    fn a_graph_replays_with_new_routes_and_asks_nothing_of_the_host(card) {
        let mut rig = Rig::small(card);
        for (backend, tokens) in BACKENDS.into_iter().flat_map(|backend| [(backend, 1), (backend, 6)]) {
            let (mut executor, engine) = (rig.executor(&options(backend, 5)).unwrap(), Engine::new(card, &small_layer(), tokens));
            let counts = || card.is_emulated().then(|| card.emulator().counts()).map(|c| (c.allocations, c.synchronizations));
            let before = counts();
            let graph = engine.capture(&mut executor, 2).unwrap();
            assert_eq!(counts(), before);
            for seed in 0..4 {
                let sample = rig.sample(2, tokens, seed);
                assert_same_bits(&engine.replay(&graph, &sample), &rig.on_cpu(2, &sample), backend.name());
            }
            executor.check().unwrap();
        }
    }

    fn arrays_may_be_of_any_type(card) {
        let mut rig = Rig::small(card);
        let mut sample = rig.sample(0, 3, 1);
        sample.x.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32());
        sample.weights.iter_mut().for_each(|weight| *weight = bf16::from_f32(*weight).to_f32());
        let device = card.device();
        let x = device.upload(&Vec::from_iter(sample.x.iter().map(|&x| f16::from_f32(x)))).unwrap();
        let weights = device.upload(&Vec::from_iter(sample.weights.iter().map(|&w| bf16::from_f32(w)))).unwrap();
        let ids = device.upload(&Vec::from_iter(sample.ids.iter().map(|&id| i64::from(id)))).unwrap();
        let y = device.allocate(x.bytes()).unwrap();
        let arrays = [(&x, Dtype::F16), (&ids, Dtype::I64), (&weights, Dtype::Bf16), (&y, Dtype::Bf16)];
        let [x, ids, weights, output] = arrays.map(|(buffer, dtype)| DeviceArray { address: buffer.ptr(), dtype });
        let step = DeviceStep { tokens: 3, top_k: 4, x, ids, weights, y: output };
        let engine = Engine { step, ..Engine::new(card, &small_layer(), 1) };

        let mut executor = rig.executor(&options(Backend::Hybrid, 5)).unwrap();
        engine.enqueue(&mut executor, 0).unwrap();
        engine.stream.synchronize().unwrap();
        assert_eq!(y.read::<bf16>().unwrap(), Vec::from_iter(rig.on_cpu(0, &sample).into_iter().map(bf16::from_f32)));
    }

    /// Expert 0 is all NaN, and is resident from the start.
    fn skipped_routes_read_nothing(card) {
        let clean = ftgen::measure::synthetic_records(&small_layer(), 1, 12).unwrap();
        let layer = Records::build(&small_layer(), 0..9, |expert, record| {
            if expert == 0 { record.fill(0xff) } else { record.copy_from_slice(clean.record(expert)) }
            Ok(())
        });
        let mut rig = Rig::with_records(card, vec![layer.unwrap()]);
        for backend in BACKENDS {
            let mut executor = rig.executor(&options(backend, 4)).unwrap();
            let poisoned = Sample { ids: vec![0; 12], ..rig.sample(0, 3, 0) };
            let mut y = vec![0.0; poisoned.x.len()];
            executor.run_host(0, &poisoned.step(), &mut y).unwrap();
            assert!(y.iter().all(|y| y.is_nan()));
            // Skipped, repeated, and owned by another instance.
            let sample = Sample { ids: vec![-1, 5, 5, 11, -1, -1, -1, -1, 8, 10, 7, 6], ..poisoned };
            assert!(rig.assert_runs(&mut executor, 0, &sample).iter().all(|y| y.is_finite()));
        }
    }

    fn empty_and_wide_steps_work(card) {
        let mut rig = Rig::small(card);
        for backend in BACKENDS {
            let mut executor = rig.executor(&options(backend, 5)).unwrap();
            let null = |dtype| DeviceArray { address: 0, dtype };
            let (x, ids) = (null(Dtype::F32), null(Dtype::I32));
            let step = DeviceStep { tokens: 0, top_k: 4, x, ids, weights: x, y: x };
            Engine { step, ..Engine::new(card, &small_layer(), 1) }.enqueue(&mut executor, 0).unwrap();
            for (tokens, top_k) in [(0, 4), (2, 0), (2, 12)] {
                rig.assert_runs(&mut executor, 0, &Sample::new(&LayerSpec { top_k, ..small_layer() }, tokens, 3));
            }
        }
    }

    fn only_routed_experts_move_and_each_once(card) {
        let mut rig = Rig::small(card);
        let mut executor = rig.executor(&options(Backend::Offload, 6)).unwrap();
        let sample = Sample { ids: [9, 10, 11, 9].repeat(4), ..rig.sample(0, 4, 0) };
        for calls in 1..=2 {
            rig.assert_runs(&mut executor, 0, &sample);
            let report = executor.report().unwrap();
            assert_eq!((report.total.fetched, report.total.active, report.layers[0].calls), (3, 3 * calls, calls));
        }
    }

    fn long_prompts_take_the_gemm_and_leave_the_cache_alone(card) {
        let mut rig = Rig::small(card);
        rig.bundle.units.extend(card.bundle(&card.keys(&[Family::GpuPrefill], &problem(&small_layer()))).units);
        for backend in BACKENDS {
            let mut options = options(backend, 14);
            options.workspace_bytes = Some(1 << 20);
            let mut executor = rig.executor(&options).unwrap();
            let (token, prompt) = (rig.sample(1, 1, 0), rig.sample(1, 40, 1));
            (0..4).for_each(|_| drop(rig.assert_runs(&mut executor, 1, &token)));
            let (before, mut y) = (executor.report().unwrap().total, vec![f32::NAN; prompt.x.len()]);
            executor.run_host(1, &prompt.step(), &mut y).unwrap();
            assert_accurate(&y, &rig.layers[1], &prompt.step(), Precision::Fast, backend.name());
            rig.assert_runs(&mut executor, 1, &token);
            assert_eq!(executor.report().unwrap().total.missing, before.missing);
        }
    }

    fn the_cache_resizes_and_an_older_graph_is_caught(card) {
        let mut rig = Rig::small(card);
        for backend in [Backend::Offload, Backend::Hybrid] {
            let (mut executor, engine) = (rig.executor(&options(backend, 8)).unwrap(), Engine::new(card, &small_layer(), 1));
            let graph = engine.capture(&mut executor, 0).unwrap();
            for slots in [20, 2, 36, 9] {
                executor.resize(CacheSize::Bytes(slots * rig.layers[0].layout.bytes + 1)).unwrap();
                assert_eq!(executor.report().unwrap().slots, [slots]);
                rig.assert_serves(&mut executor);
            }
            engine.replay(&graph, &rig.sample(0, 1, 0));
            assert_refused(executor.check(), "resized");
            rig.assert_serves(&mut executor);
        }
    }

    fn a_recorded_profile_fills_the_cache(card) {
        let (mut rig, folder) = (Rig::small(card), tempfile::tempdir().unwrap());
        let (mut options, path) = (options(Backend::Offload, 12), folder.path().join("usage.json"));
        let sample = Sample { ids: vec![11, 7, 9, 5], ..rig.sample(1, 1, 0) };
        for hit_rate in [0.0, 1.0] {
            let mut executor = rig.executor(&options).unwrap();
            rig.assert_runs(&mut executor, 1, &sample);
            assert_eq!(executor.report().unwrap().hit_rate, Some(hit_rate));
            let output = ftgen_core::output::Output::new(&path, &Default::default()).unwrap();
            ftgen_runtime::gpu::cache::usage::write(output, executor.uses().unwrap()).unwrap();
            options.usage = Some(path.clone());
        }
        for (text, cause) in [("{", "EOF"), (r#"{"version":2,"uses":[]}"#, "version"), (r#"{"version":1,"uses":[[1]]}"#, "other layers")] {
            std::fs::write(&path, text).unwrap();
            assert_refused(rig.executor(&options), cause);
        }
    }

    fn ids_out_of_range_are_reported_and_touch_nothing(card) {
        let mut rig = Rig::small(card);
        for (backend, id) in BACKENDS.into_iter().flat_map(|backend| [12, -2, i32::MAX].map(|id| (backend, id))) {
            let (mut executor, engine) = (rig.executor(&options(backend, 6)).unwrap(), Engine::new(card, &small_layer(), 1));
            let sample = Sample { ids: vec![7, -1, 3, 10], ..rig.sample(1, 1, 0) };
            engine.load(&Sample { ids: vec![7, id, 3, 10], ..sample.clone() });
            engine.enqueue(&mut executor, 1).unwrap();
            assert_same_bits(&engine.output(), &rig.on_cpu(1, &sample), backend.name());
            assert_refused(engine.enqueue(&mut executor, 1), "out of range");
            rig.assert_runs(&mut executor, 2, &sample);
        }
    }
}
