//! Values at the edges: clamps, outliers, the largest sums, and what is no number.

use ftgen_formats::{GRANULE, RecordLayout};
use ftgen_runtime::reference;

use super::tiers::{kernels, promised, uneven};
use super::twins::Tiles;
use super::*;

/// Runs each precision on the best tier, and on AMX for its GEMM.
fn assert_accurate_everywhere(layer: &LayerSpec, sample: &Sample, label: &str) {
    let (records, mut tiles) = (records(layer), Tiles::new());
    let ways = [(Precision::Fast, Tier::best()), (Precision::Precise, Tier::best()), (Precision::Fast, Tier::Amx)];
    for (precision, tier) in ways {
        let kernels = kernels(&key(layer, precision, tier), &mut tiles);
        let y = forward(&mut executor(&kernels, |_| {}), &records, &sample.step());
        assert_accurate(&y, &records, &sample.step(), precision, &format!("{label} on {tier}"));
    }
}

#[test]
fn clamps_hold_for_inputs_that_reach_them() {
    let clamped: Vec<_> = every_feature().into_iter().filter(|layer| format!("{layer:?}").contains("limit")).collect();
    assert_eq!(clamped.len(), 3);
    clamped.par_iter().for_each(|layer| {
        // Gate and up then spread to 30 and beyond. Clamping magnifies the inputs' rounding, so these round exactly.
        let mut sample = uneven(layer);
        sample.x.iter_mut().for_each(|x| *x = 12f32.copysign(*x));
        assert_accurate_everywhere(layer, &sample, "large inputs");
    });
}

#[test]
fn outliers_overflow_nothing() {
    [mixed(["q4_k", "q4_1", "q8_0"]), mixed(["f16", "fp8_block", "f16"])].par_iter().for_each(|layer| {
        assert_accurate_everywhere(layer, &uneven(layer).with_outliers(layer), "an outlier");
        let mut sample = uneven(layer);
        for x in sample.x.chunks_mut(layer.hidden) {
            x[GRANULE..2 * GRANULE].iter_mut().for_each(|x| *x += 5000.0);
        }
        assert_accurate_everywhere(layer, &sample, "a granule whose sum is beyond f16");
    });
}

/// Random weights and inputs stay far from where 16-bit sums saturate. Equal ones reach it.
#[test]
fn the_largest_products_saturate_no_sum() {
    format_layers().par_iter().filter(|layer| !has_floats(layer)).for_each(|layer| {
        let (layout, fills) = (RecordLayout::new(layer), [0x00, 0xff, 0x77, 0x88, 0x7f, 0x80]);
        let extreme = |expert: usize, record: &mut [u8]| {
            layout.synthesize(1, record);
            for (_, matrix) in layout.matrices() {
                for (tile, block) in (0..matrix.tiles()).flat_map(|tile| (0..matrix.blocks()).map(move |b| (tile, b))) {
                    let codes = matrix.block.codes_offset..matrix.block.bytes(matrix.granules_in(block));
                    record[matrix.block_offset(tile, block)..][codes].fill(fills[expert]);
                }
            }
            Ok(())
        };
        let records = Records::build(layer, 0..layer.experts, extreme).unwrap();
        let x: Vec<_> = [1.0, -1.0].into_iter().flat_map(|sign| vec![sign; layer.hidden]).collect();
        let ids: Vec<_> = (0..12).map(|route| route % 6).collect();
        let step = HostStep { x: &x, ids: &ids, weights: &[1.0; 12] };
        // The portable tier's sums are 32 bits wide throughout.
        let portable = bundle(&key(layer, Precision::Fast, *Tier::available().last().unwrap()));
        let wide = forward(&mut executor(&portable, |_| {}), &records, &step);
        assert!(wide.iter().all(|value| value.is_finite()));
        assert_same_bits(&promised(&records, &step, Precision::Fast), &wide, &layer.format_name());
    });
}

/// Subnormal codes are too small to show among random weights, so each expert's down matrix has one code alone.
#[test]
fn every_fp8_code_has_its_value_on_every_tier() {
    let cases = [("fp8_e4m3", 0x7f), ("fp8_e5m2", 0x7c)].map(|format| [Tier::best(), Tier::Amx].map(|t| (format, t)));
    cases.as_flattened().par_iter().for_each(|&((format, first_not_finite), tier)| {
        let codes: Vec<u8> = (0..=u8::MAX).filter(|code| code & 0x7f < first_not_finite).collect();
        let layer = LayerSpec::uniform(format, [32, 32, codes.len(), 1]).unwrap();
        let layout = RecordLayout::new(&layer);
        let one_code = |expert: usize, record: &mut [u8]| {
            layout.synthesize(1, record);
            for tile in 0..layout.down.tiles() {
                record[layout.down.block_offset(tile, 0)..][..layout.down.block.bytes(1)].fill(codes[expert]);
            }
            Ok(())
        };
        let (records, mut tiles) = (Records::build(&layer, 0..codes.len(), one_code).unwrap(), Tiles::new());
        let sample = Sample { ids: (0..codes.len() as i32).collect(), ..Sample::new(&layer, codes.len(), 1) };
        let kernels = kernels(&key(&layer, Precision::Fast, tier), &mut tiles);
        let y = forward(&mut executor(&kernels, |_| {}), &records, &sample.step());
        let expected = reference::forward(&records, &sample.step()).unwrap();
        for (code, (y, expected)) in codes.iter().zip(y.chunks(layer.hidden).zip(expected.chunks(layer.hidden))) {
            let close = |(&y, &expected): (&f32, &f64)| (f64::from(y) - expected).abs() <= 1e-3 * expected.abs();
            assert!(y.iter().zip(expected).all(close), "{format} {code:#x} on {tier}: {y:?}, not {expected:?}");
        }
    });
}

#[test]
fn a_nan_or_an_infinity_spoils_its_own_token_and_no_other() {
    for (layer, tier) in
        [(uniform("q4_k"), Tier::best()), (uniform("bf16"), Tier::best()), (uniform("bf16"), Tier::Amx)]
    {
        let (records, mut sample, mut tiles) = (records(&layer), uneven(&layer), Tiles::new());
        let mut executor = executor(&kernels(&key(&layer, Precision::Fast, tier), &mut tiles), |_| {});
        let clean = forward(&mut executor, &records, &sample.step());
        for (token, value) in [f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY].into_iter().enumerate() {
            sample.x[token * layer.hidden + 5] = value;
        }
        sample.x[3 * layer.hidden..4 * layer.hidden].fill(0.0);
        let y = forward(&mut executor, &records, &sample.step());
        let (spoiled, rest) = y.split_at(3 * layer.hidden);
        assert!(spoiled.iter().all(|value| !value.is_finite()), "{} on {tier}", layer.format_name());
        assert!(rest[..layer.hidden].iter().all(|value| *value == 0.0));
        assert_same_bits(&rest[layer.hidden..], &clean[4 * layer.hidden..], "the other tokens");
    }
}
