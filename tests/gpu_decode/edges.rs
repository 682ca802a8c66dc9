//! Routes, types and shapes at their edges. The tests of a card share one compiled layer.

use ftgen_codegen::Schedule;
use ftgen_formats::LayerSpec;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::step::FAULT_BAD_ID;
use ftgen_runtime::{Dtype, Precision};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{self, assert_same_bits};
use half::{bf16, f16};

use crate::rig::{CHUNK, Call, Rig, every_width, tokens};

fn layer() -> LayerSpec {
    LayerSpec { hidden: 288, intermediate: 64, ..layers::uniform("q4_k") }
}

fn rig(card: &Card) -> Rig {
    Rig::new(card, &layer(), Precision::Fast)
}

/// A batch, and parts of it that run token by token.
fn batch_and_single() -> [Sample; 3] {
    [0..8, 0..1, 0..3].map(|part| tokens(&every_width(&layer()), &layer(), part))
}

fn with_routes(tokens: usize, top_k: usize, id: impl Fn(usize) -> i32) -> Sample {
    let routes = 0..tokens * top_k;
    let weights = routes.clone().map(|route| 0.25 + route as f32 / 64.0).collect();
    Sample { ids: routes.map(id).collect(), weights, ..Sample::new(&layer(), tokens, 5) }
}

on_cards! {
    fn batches_run_in_chunks(card: &Card) {
        rig(card).check_with_cpu(&Sample::new(&layer(), 2 * CHUNK + 1, 2).with_outliers(&layer()));
    }

    fn a_step_may_have_any_number_of_routes(card: &Card) {
        let rig = rig(card);
        for top_k in [1, 6, 37] {
            rig.check_with_cpu(&with_routes(5, top_k, |route| route as i32 * 5 % 6));
        }
        for tokens in [0, 1, 3] {
            let zeros = vec![0.0; tokens * layer().hidden];
            assert_same_bits(&rig.run(&with_routes(tokens, 0, |_| 0)), &zeros, "no routes");
            assert_same_bits(&rig.run(&with_routes(tokens, 2, |_| -1)), &zeros, "only skipped routes");
        }
    }

    fn a_bad_id_is_skipped_and_reported(card: &Card) {
        let rig = rig(card);
        for mut sample in batch_and_single() {
            sample.ids[1] = -1;
            let expected = rig.run(&sample);
            for (id, ids) in [(6, Dtype::I32), (-2, Dtype::I64), (i32::MAX, Dtype::I64), (i32::MIN, Dtype::I32)] {
                sample.ids[1] = id;
                let (y, fault) = rig.call(&sample, &Call { ids, ..Call::default() });
                assert_eq!(fault, FAULT_BAD_ID, "id {id}");
                assert_same_bits(&y, &expected, "a bad id");
            }
        }
    }

    fn absent_experts_are_not_read(card: &Card) {
        let (rig, record) = (rig(card), ftgen_formats::RecordLayout::new(&layer()).bytes);
        for sample in batch_and_single() {
            let ids = sample.ids.iter().map(|&id| if (1..5).contains(&id) { id } else { -1 }).collect();
            let weights = sample.ids.iter().map(|&id| if (1..5).contains(&id) { 0.5 } else { f32::NAN }).collect();
            let sample = Sample { weights, ..sample };
            let expected = rig.run(&Sample { ids, ..sample.clone() });
            [0, 5].iter().for_each(|expert| rig.resident.write(expert * record, &vec![0xffu8; record]).unwrap());
            let (y, fault) = rig.call(&sample, &Call { present: Some(1..5), ..Call::default() });
            assert!(fault == 0 && y.iter().all(|y| y.is_finite()));
            assert_same_bits(&y, &expected, "a part of the experts");
        }
    }

    fn routes_rows_add_up_to_the_tokens(card: &Card) {
        let (rig, hidden) = (rig(card), layer().hidden);
        for tokens in [1, 3, CHUNK + 2] {
            let sample = with_routes(tokens, 3, |route| route as i32 % 7 - 1);
            let (rows, _) = rig.call(&sample, &Call { per_route: true, ..Call::default() });
            let mut sums = vec![0.0; tokens * hidden];
            for (route, row) in rows.chunks(hidden).enumerate() {
                if sample.ids[route] < 0 {
                    assert!(row.iter().all(|value| value.is_nan()), "a skipped route's row was written");
                } else {
                    sums[route / 3 * hidden..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            }
            assert_same_bits(&sums, &rig.run(&sample), "rows per route");
        }
    }

    fn narrow_types_only_round_inputs_and_outputs(card: &Card) {
        let rig = rig(card);
        let roundings: [fn(f32) -> f32; 2] = [|x| f16::from_f32(x).to_f32(), |x| bf16::from_f32(x).to_f32()];
        for (floats, round) in [Dtype::F16, Dtype::Bf16].into_iter().zip(roundings) {
            let rounded = |values: &[f32]| values.iter().copied().map(round).collect::<Vec<_>>();
            for sample in batch_and_single() {
                let sample = Sample { x: rounded(&sample.x), weights: rounded(&sample.weights), ..sample };
                let (y, _) = rig.call(&sample, &Call { floats, ids: Dtype::I64, ..Call::default() });
                assert_same_bits(&y, &rounded(&rig.run(&sample)), "16-bit arrays");
            }
        }
    }

    fn a_nan_spoils_only_its_token(card: &Card) {
        let (rig, hidden, mut sample) = (rig(card), layer().hidden, every_width(&layer()));
        let expected = rig.run(&sample);
        sample.x[40] = f32::NAN;
        let y = rig.run(&sample);
        assert!(y[..hidden].iter().all(|y| y.is_nan()));
        assert_same_bits(&y[hidden..], &expected[hidden..], "the other tokens");
    }

    fn a_graph_replays_with_new_routes(card: &Card) {
        let rig = rig(card);
        for tokens in [1, 4] {
            let staged = rig.stage(&Sample::new(&layer(), tokens, 0), &Call::default());
            let graph = rig.stream.capture(|| (0..2).try_for_each(|_| rig.enqueue(&staged))).unwrap();
            for sample in (1..4).map(|seed| Sample::new(&layer(), tokens, seed)) {
                let [x, ids, weights] = &staged.inputs;
                x.write(0, &sample.x).and(ids.write(0, &sample.ids)).and(weights.write(0, &sample.weights)).unwrap();
                // SAFETY: `staged` and the kernels outlive the wait in `collect`.
                unsafe { rig.stream.replay(&graph) }.unwrap();
                assert_same_bits(&rig.collect(&staged).0, &rig.run(&sample), "a replay");
            }
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn ids_that_collide_in_dedup_stay_apart(card: &Card) {
        // 2047 and 4095 share the last entry of the table, so probing also wraps around, onto 0 and 2048.
        let layer = LayerSpec { hidden: 32, intermediate: 32, experts: 4096, ..layer() };
        let ids = vec![2047, 4095, 0, 4095, 2047, 2048, 0, 2047];
        Rig::new(card, &layer, Precision::Precise).check_with_cpu(&Sample { ids, ..Sample::new(&layer, 4, 1) });
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn schedules_do_not_change_bits(card: &Card) {
        let layer = |up| LayerSpec { hidden: 1120, intermediate: 544, ..layers::mixed([up, up, "fp8_e5m2"]) };
        let (codebook, integer) = (layer("iq2_xs"), layer("q5_k"));
        let schedules = [
            "single_tokens=1,wide_warps=1,up_warps=2,down_warps=2,single_up_warps=3,single_down_warps=2,stages=3,piece_words=8",
            "up_warps=8,down_warps=1,wide_above=9,single_up_words=32,stages=1,piece_words=32",
        ];
        for (layer, sample) in [(&codebook, every_width(&codebook)), (&integer, Sample::new(&integer, 3, 1))] {
            let run = |text: &str| Rig::scheduled(card, layer, Precision::Fast, &text.parse::<Schedule>().unwrap()).check(&sample);
            assert_same_bits(&run(schedules[0]), &run(schedules[1]), "two schedules");
        }
    }
}
