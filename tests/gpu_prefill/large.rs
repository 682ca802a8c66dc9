//! Many routes, many experts and wide offsets.

use ftgen_formats::LayerSpec;
use ftgen_runtime::Precision;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::step::ExpertWork;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::assert_same_bits;

use crate::edges::{small_layer, small_rig};
use crate::rig::Rig;

on_cards! {
    [emulated = "sm_90"]
    fn more_than_65536_routes_are_sorted(card: &Card) {
        let (rig, layer) = (small_rig(card), LayerSpec { experts: 256, top_k: 256, ..small_layer() });
        let mut sample = Sample::new(&layer, 260, 1);
        // The emulator multiplies one route in 128; a card, all of them.
        let kept = if card.is_emulated() { 2 } else { 256 };
        sample.ids.iter_mut().for_each(|id| *id = if *id < kept { *id % 8 } else { -1 });
        rig.check(&rig.run(&sample), &sample, "66,560 routes");
    }
}

on_cards! {
    [emulated = "sm_86"]
    fn experts_may_outnumber_the_sorting_threads(card: &Card) {
        let layer = LayerSpec::uniform("q4_0", [32, 32, 2500, 4]).unwrap();
        let (rig, mut sample) = (Rig::new(card, &layer, Precision::Fast, "height=16"), Sample::new(&layer, 12, 1));
        sample.ids[..4].copy_from_slice(&[2499, 0, 1023, 1024]);
        rig.check(&rig.run(&sample), &sample, "2,500 experts");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_record_may_lie_beyond_4_gib(card: &Card) {
        let one = LayerSpec::uniform("bf16", [512, 384, 1, 1]).unwrap();
        let (mut rig, mut sample) = (Rig::new(card, &one, Precision::Fast, "height=16"), Sample::new(&one, 3, 1));
        let (near, far) = (rig.run(&sample), 4095 * rig.records.layout.bytes as u64);
        rig.check(&near, &sample, "the first record");
        assert!(far > 1 << 32);
        // Only the last expert is routed, so the others' records need not exist.
        rig.kernels = crate::rig::kernels(card, &LayerSpec { experts: 4096, ..one }, Precision::Fast, "height=16");
        sample.ids.fill(4095);
        let (arrays, records) = (rig.upload(&sample), rig.resident.ptr() - far);
        rig.run_work(&ExpertWork { records, present: 0..4096, id_limit: 4096, ..rig.work(&arrays) }, 3);
        assert_same_bits(&arrays.y(), &near, "the last record");
    }
}

/// Tokens times routes times the hidden size passes 2^31, and the routes' rows 2^32 bytes.
#[test]
#[ignore = "needs a GPU"]
fn ten_times_the_usual_prompt_repeats_its_first_part() {
    let layer = LayerSpec::uniform("nvfp4", [2048, 128, 32, 32]).unwrap();
    let (rig, part) = (Rig::new(&Card::hardware(), &layer, Precision::Fast, ""), Sample::new(&layer, 5, 1));
    let expected = rig.run(&part);
    rig.check(&expected, &part, "the first part");
    let long = Sample { x: part.x.repeat(8192), ids: part.ids.repeat(8192), weights: part.weights.repeat(8192) };
    let arrays = rig.upload(&long);
    rig.run_work(&rig.work(&arrays), 4096);
    let (y, expected) = (arrays.y(), expected.repeat(8192));
    assert!(bytemuck::cast_slice::<_, u8>(&y) == bytemuck::cast_slice::<_, u8>(&expected));
}
