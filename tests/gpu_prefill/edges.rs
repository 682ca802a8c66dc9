//! Routes, strategies, chunks and array types.

use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::prefill::{Strategy, Workspace};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::step::{ExpertWork, FAULT_BAD_ID};
use ftgen_runtime::{DeviceArray, DeviceStep, Dtype, Error, Precision};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::assert_same_bits;

use crate::rig::{Arrays, Rig, poisoned, with_counts};

pub fn small_layer() -> LayerSpec {
    LayerSpec::uniform("q4_0", [160, 64, 8, 3]).unwrap()
}

pub fn small_rig(card: &Card) -> Rig {
    Rig::new(card, &small_layer(), Precision::Fast, "height=48")
}

on_cards! {
    [emulated = "sm_90"]
    fn strategies_and_chunks_give_the_same_bits(card: &Card) {
        let (mut rig, sample) = (small_rig(card), with_counts(&small_layer(), &[1, 0, 32, 33, 48, 49, 170, 16]));
        let ragged = rig.run(&sample);
        rig.check(&ragged, &sample, "ragged");
        for strategy in [Strategy::PerExpert, Strategy::PadAndClip(32), Strategy::PadAndClip(200), Strategy::Ragged] {
            rig.kernels.strategy = strategy;
            assert_same_bits(&rig.run(&sample), &ragged, &format!("{strategy:?}"));
        }
        let arrays = rig.upload(&sample);
        rig.run_work(&rig.work(&arrays), 50);
        assert_same_bits(&arrays.y(), &ragged, "in chunks");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn one_expert_can_take_every_row(card: &Card) {
        let (rig, mut sample) = (small_rig(card), Sample::new(&small_layer(), 120, 1));
        sample.ids.fill(7);
        rig.check(&rig.run(&sample), &sample, "one expert");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn empty_work_gives_nothing_or_zeros(card: &Card) {
        let (rig, mut sample) = (small_rig(card), Sample::new(&small_layer(), 5, 1));
        let (arrays, null) = (rig.upload(&sample), DeviceArray { address: 0, dtype: Dtype::F32 });
        let step = DeviceStep { tokens: 0, x: null, y: null, weights: null, ..arrays.step };
        rig.run_work(&ExpertWork { step, ..rig.work(&arrays) }, 0);
        sample.ids.fill(-1);
        assert_eq!(rig.run(&sample), vec![0.0; sample.x.len()], "every route skipped");
        (sample.ids, sample.weights) = (vec![], vec![]);
        assert_eq!(rig.run(&sample), vec![0.0; sample.x.len()], "no routes");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn absent_experts_are_skipped_and_bad_ids_reported(card: &Card) {
        let (rig, mut sample) = (small_rig(card), Sample::new(&small_layer(), 20, 2));
        let run = |sample: &Sample| {
            let (arrays, records) = (rig.upload(sample), rig.resident.at(2 * rig.records.layout.bytes));
            rig.run_work(&ExpertWork { records, present: 2..6, ..rig.work(&arrays) }, 20);
            (arrays.y(), rig.fault.read::<u32>().unwrap()[0])
        };
        let (y, fault) = run(&sample);
        assert_eq!(fault, 0);
        sample.ids.iter_mut().filter(|id| !(2..6).contains(*id)).for_each(|id| *id = -1);
        rig.check(&y, &sample, "a range of experts");
        let skipped = sample.ids.iter().position(|id| *id == -1).unwrap();
        for id in [8, -2, i32::MIN] {
            sample.ids[skipped] = id;
            rig.fault.write(0, &[0u32]).unwrap();
            assert_eq!(run(&sample), (y.clone(), FAULT_BAD_ID), "id {id}");
        }
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_token_that_is_not_finite_harms_no_other(card: &Card) {
        let (rig, mut sample) = (small_rig(card), Sample::new(&small_layer(), 20, 3));
        let (clean, hidden) = (rig.run(&sample), small_layer().hidden);
        sample.x[5] = f32::NAN;
        let y = rig.run(&sample);
        assert!(y[..hidden].iter().all(|value| value.is_nan()));
        assert_same_bits(&y[hidden..], &clean[hidden..], "the other tokens");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn arrays_may_have_any_type_and_top_k(card: &Card) {
        let rig = small_rig(card);
        for (dtype, top_k) in [(Dtype::F16, 1), (Dtype::Bf16, 11)] {
            let mut sample = Sample::new(&LayerSpec { experts: 16, top_k, ..small_layer() }, 9, 4);
            sample.ids.iter_mut().for_each(|id| *id %= 8);
            let arrays = Arrays::new(&rig.device, &sample, small_layer().hidden, dtype);
            rig.run_work(&rig.work(&arrays), 4);
            rig.check(&arrays.y(), &sample, &format!("{dtype:?}"));
        }
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_captured_call_follows_new_routes(card: &Card) {
        let (rig, [first, second]) = (small_rig(card), [1, 2].map(|seed| Sample::new(&small_layer(), 20, seed)));
        let (arrays, ids) = (rig.upload(&second), rig.device.upload(&first.ids).unwrap());
        let (mut work, workspace) = (rig.work(&arrays), poisoned(&rig.device, rig.kernels.workspace_bytes(20, 3)));
        work.step.ids.address = ids.ptr();
        // SAFETY: the buffers outlive the replays.
        let graph = rig.stream.capture(|| unsafe { rig.kernels.enqueue(&rig.stream, &work, (&workspace).into()) }).unwrap();
        for routes in [&first.ids, &second.ids] {
            ids.write(0, routes).unwrap();
            // SAFETY: as above.
            unsafe { rig.stream.replay(&graph) }.unwrap();
            rig.stream.synchronize().unwrap();
        }
        assert_same_bits(&arrays.y(), &rig.run(&second), "replayed");
    }
}

#[test]
fn the_workspace_grows_linearly_and_too_small_a_one_is_refused() {
    let rig = small_rig(&Card::emulated("sm_90"));
    let [usual, long] = [4096, 40_960].map(|tokens| rig.kernels.workspace_bytes(tokens, 3));
    assert!(long <= 10 * usual, "{usual} and {long} bytes");
    let arrays = rig.upload(&Sample::new(&small_layer(), 4, 1));
    // SAFETY: nothing is launched.
    let refused =
        unsafe { rig.kernels.enqueue(&rig.stream, &rig.work(&arrays), Workspace { address: 0, bytes: 1024 }) };
    assert!(matches!(refused, Err(Error::Memory(_))), "{refused:?}");
}
