//! The kernels as an engine with its own expert kernels calls them.

use ftgen_codegen::Family;
use ftgen_runtime::cache::{CacheKernels, EnsureOptions, Fetch};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::{Backend, DeviceStep, Model, Wait};
use ftgen_testkit::gpu::{Card, on_cards};

use crate::rig::{Engine, assert_refused, options, problem, small_layer};

/// Expert `e` is four words of `e + 100`. On the CPU it multiplies its input by `e`.
fn serve(card: &Card, slots: usize) -> (CacheKernels, std::sync::mpsc::Receiver<usize>) {
    let model = Model { checkpoint: ftgen_checkpoint::Model::synthetic(vec![small_layer(); 2], 0).unwrap() };
    let bundle = card.bundle(&card.keys(&[Family::GpuStep], &problem(&small_layer())));
    let mut cache = CacheKernels::on(card.device(), &model, &bundle, 16, &options(Backend::Auto, slots)).unwrap();
    let (rings, rung) = std::sync::mpsc::channel();
    let wait = cache.serve(move |request| {
        rings.send(request.layer).unwrap();
        for (route, row) in request.rows.chunks_mut(64).enumerate() {
            let factor = if request.step.ids[route] < 0 { f32::NAN } else { request.step.ids[route] as f32 };
            let products = request.step.x[route / 4 * 64..].iter().map(|x| x * factor * request.step.weights[route]);
            row.iter_mut().zip(products).for_each(|(row, product)| *row = product);
        }
        Ok(())
    });
    assert_eq!(wait.unwrap(), Wait::Spin);
    (cache, rung)
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn an_engine_composes_its_own_step(card: &Card) {
        let (mut cache, rung) = serve(card, 6);
        let records = card.device().pinned(12 * 16).unwrap();
        (0..48).for_each(|word| records.word(4 * word).store(100 + word as u32 / 4, std::sync::atomic::Ordering::SeqCst));
        let engine = Engine::new(card, &small_layer(), 2);
        let (step, stream, mut split) = (engine.step, engine.stream.raw() as *mut _, None);
        let mut how = EnsureOptions::new(Fetch::AtMost(2));
        how.stats = true;
        // SAFETY: each replay is waited for.
        let graph = engine.stream.capture(|| unsafe {
            let cpu_ids = split.insert(cache.ensure(1, &step, how, stream)?).cpu_ids;
            cache.publish(1, &step, cpu_ids, stream)?;
            cache.fetch(records.ptr(), stream)?;
            cache.combine(1, &step, cpu_ids, stream)
        });
        let (graph, split) = (graph.unwrap(), split.unwrap());
        let read = |from, words: usize| {
            let mut values = vec![0i32; words];
            let transfer = ftgen_runtime::gpu::driver::Transfer::ToHost { to: values.as_mut_ptr().cast(), from };
            // SAFETY: the wait follows.
            unsafe { engine.stream.copy(transfer, 4 * words) }.unwrap();
            engine.stream.synchronize().map(|()| values).unwrap()
        };

        // Six experts arrive two a step, and then the doorbell stays quiet.
        let ids = vec![3, 9, -1, 5, 9, 1, 11, 7];
        for (round, left) in [4, 2, 0, 0].into_iter().enumerate() {
            let x: Vec<_> = (0..128).map(|value| (value + round) as f32).collect();
            engine.buffers.y.write(0, &[0.5f32; 128]).unwrap();
            let y = engine.replay(&graph, &Sample { x: x.clone(), ids: ids.clone(), weights: vec![2.0; 8] });
            let (slots, cpu_ids, slot_words) = (read(split.slots, 8), read(split.cpu_ids, 8), read(split.records, 24));
            assert_eq!(cpu_ids.iter().filter(|&&id| id >= 0).count(), left);
            for route in (0..8).filter(|&route| ids[route] >= 0 && cpu_ids[route] < 0) {
                assert_eq!(slot_words[4 * slots[route] as usize..][..4], [100 + ids[route]; 4]);
            }
            let on_cpu = |token: usize| cpu_ids[4 * token..][..4].iter().map(|&id| id.max(0)).sum::<i32>() as f32;
            assert_eq!(y, Vec::from_iter(x.iter().enumerate().map(|(at, x)| 0.5 + 2.0 * x * on_cpu(at / 64))));
            assert_eq!(Vec::from_iter(rung.try_iter()), if left > 0 { vec![1] } else { vec![] });
        }
        let counts = cache.stats().unwrap().into_iter().map(|stats| (stats.calls, stats.fetched, stats.missing));
        assert_eq!(Vec::from_iter(counts), [(4, 6, 12), (0, 0, 0), (4, 6, 12)]);
        cache.check().unwrap();

        // SAFETY: these are refused before anything is enqueued.
        unsafe {
            assert_refused(cache.ensure(2, &step, how, stream), "no layer 2");
            assert_refused(cache.ensure(0, &DeviceStep { tokens: 5, ..step }, how, stream), "max_decode_tokens");
        }
    }
}
