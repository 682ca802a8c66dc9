//! Whole executors on the HIP driver, against each behaviour of the mock: right answers, or a clear refusal.

use std::sync::Arc;

use ftgen_codegen::{Family, Key, Problem};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::CpuExecutor;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, Bundle, Options, Precision, Result, Wait};
use ftgen_testkit::gpu::{Card, MockHip, Rocm};
use ftgen_testkit::layers::{self, assert_accurate};
use rayon::prelude::*;

fn small_layer() -> LayerSpec {
    LayerSpec::uniform("q4_0", [64, 32, 8, 4]).unwrap()
}

/// The generic source, which a card of either wave size takes.
fn bundle(layer: &LayerSpec) -> Bundle {
    let key = |family, target: &str| Key {
        family,
        problem: Problem { layer: layer.clone(), precision: Precision::Fast },
        target: target.into(),
    };
    let keys = [&Family::GPU.map(|family| key(family, "hip"))[..], &[key(Family::Cpu, Tier::best().name())]].concat();
    Card::emulated("gfx942").bundle(&keys)
}

fn open(mock: &MockHip, bundle: Bundle, records: &Arc<Records>, backend: Backend) -> Result<GpuExecutor> {
    let mut options = Options::default();
    (options.backend, options.slots, options.threads, options.fetch_fraction) = (backend, Some(3), Some(1), Some(0.5));
    (options.workspace_bytes, options.wait) = (Some(8 << 20), Wait::Stream);
    let cpu = CpuExecutor::new(&bundle, &options)?;
    GpuExecutor::new(&mock.device(), &MockHip::with_images(bundle), vec![records.clone()], Some(cpu), &options)
}

/// Captures one token's step, and replays it with new inputs and routes.
fn replay(executor: &mut GpuExecutor, records: &Records) -> Result<()> {
    let (device, spec) = (executor.device().clone(), &records.spec);
    let (stream, buffers) = (device.stream()?, StepBuffers::new(&device, spec.hidden, spec.top_k)?);
    let step = buffers.step(1, spec.top_k);
    // SAFETY: the buffers and the executor outlive each replay, which is waited for.
    let graph =
        stream.capture(|| unsafe { executor.submit(0, &step, &stream).and_then(|()| executor.finish(&stream)) })?;
    for sample in (0..6).map(|seed| Sample::new(spec, 1, seed)) {
        // SAFETY: as above.
        unsafe { buffers.send(&stream, &sample.step()).and_then(|()| Ok(stream.replay(&graph)?)) }?;
        stream.synchronize()?;
        assert_accurate(&buffers.y.read()?, records, &sample.step(), Precision::Fast, "a replay");
    }
    executor.check()
}

#[test]
fn a_hybrid_step_is_right_on_every_driver() {
    let records = Arc::new(layers::records(&small_layer()));
    for (rocm, wait, capturable) in [
        (Rocm::Records, Wait::Stream, true),
        (Rocm::Executes, Wait::Stream, true),
        (Rocm::ExecutesWithoutNodes, Wait::Spin, true),
        (Rocm::ReplaysWithoutWaits, Wait::Spin, true),
        (Rocm::Unsupported, Wait::Spin, true),
        (Rocm::ReplaysStale, Wait::Stream, false),
    ] {
        let mock = MockHip::new("gfx942", rocm);
        let mut executor = open(mock, bundle(&records.spec), &records, Backend::Hybrid).unwrap();
        let (sample, mut y) = (Sample::new(&records.spec, 2, 9), [0.0; 128]);
        executor.run_host(0, &sample.step(), &mut y).unwrap();
        assert_accurate(&y, &records, &sample.step(), Precision::Fast, "a direct step");
        match replay(&mut executor, &records) {
            Ok(()) => assert!(capturable, "{rocm:?}"),
            Err(refusal) => assert!(!capturable && refusal.to_string().contains("run them directly"), "{refusal}"),
        }
        let report = executor.report().unwrap();
        assert_eq!((report.wait, report.capturable), (Some(wait), capturable), "{rocm:?}");
        assert_eq!(report.fallbacks.is_empty(), wait == Wait::Stream && capturable, "{rocm:?}: {report:?}");
        assert!(report.fetch_share.unwrap() < 1.0, "the CPU took no part");
    }
}

#[test]
fn an_integrated_card_is_known_and_gets_no_copy() {
    let records = Arc::new(layers::records(&small_layer()));
    for (architecture, copied) in [("gfx1151", 0), ("gfx1100", records.bytes().len())] {
        let mock = MockHip::new(architecture, Rocm::Records);
        let mut executor = open(mock, bundle(&records.spec), &records, Backend::Gpu).unwrap();
        replay(&mut executor, &records).unwrap();
        assert_eq!(executor.report().unwrap().cache_bytes, copied);
    }
}

#[test]
fn a_card_that_computes_wrongly_is_refused() {
    let records = Arc::new(layers::records(&small_layer()));
    // Each is a card that differs from its documentation in one instruction.
    for (family, right, wrong, tokens) in [
        (Family::GpuDecode, "__builtin_amdgcn_sdot4(a, b, c", "__builtin_amdgcn_udot4(a, b, c", 1),
        (Family::GpuPrefill, "(operand(inputs), operand(weights[i]),", "(operand(weights[i]), operand(inputs),", 5),
        (Family::GpuStep, "__builtin_nontemporal_load((const Words4*)p)", "Words4{}", 1),
    ] {
        let mut bundle = bundle(&records.spec);
        let unit = bundle.units.iter_mut().find(|unit| unit.key.family == family).unwrap();
        assert!(unit.source.contains(right), "{right}");
        unit.source = unit.source.replace(right, wrong);
        let refusal = open(MockHip::new("gfx942", Rocm::Records), bundle, &records, Backend::Offload).err().unwrap();
        let expected = format!("q4_0 kernels disagree with the reference on mock (gfx942): with {tokens} tokens");
        assert!(refusal.to_string().contains(&expected), "{refusal}");
    }
}

#[test]
#[ignore = "takes minutes"]
fn every_format_and_feature_passes_the_self_check_at_both_wave_sizes() {
    [layers::every_format_mixed(), layers::every_feature()].concat().par_iter().enumerate().for_each(
        |(index, layer)| {
            for architecture in ["gfx942", ["gfx1030", "gfx1100", "gfx1201"][index % 3]] {
                let (mock, records) = (MockHip::new(architecture, Rocm::Records), Arc::new(layers::records(layer)));
                open(mock, bundle(layer), &records, Backend::Gpu).unwrap_or_else(|error| panic!("{error}"));
            }
        },
    );
}
