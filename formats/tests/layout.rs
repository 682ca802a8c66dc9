//! The packed layout, for every named format.

use ftgen_formats::{Format, LayerSpec, Projection, RecordLayout};

#[test]
fn packing_adds_at_most_three_percent() {
    for name in Format::names() {
        for [hidden, intermediate] in [[2048, 512], [2816, 704], [2688, 1856], [2880, 2880], [4096, 1408]] {
            let spec = LayerSpec::uniform(name, [hidden, intermediate, 8, 2]).unwrap();
            let whole_blocks = spec.up.format.fields.iter().all(|field| field.period < 256 || intermediate % 256 == 0);
            let growth = RecordLayout::new(&spec).bytes as f64 / spec.source_bytes() as f64;
            assert!(!whole_blocks || (1.0..=1.03).contains(&growth), "{name} {hidden}x{intermediate}: {growth}");
        }
    }
}

#[test]
fn synthetic_weights_are_centred_and_keep_an_input_s_size() {
    for name in Format::names() {
        let layout = RecordLayout::new(&LayerSpec::uniform(name, [544, 96, 8, 2]).unwrap());
        let mut record = vec![0; layout.bytes];
        layout.synthesize(1, &mut record);
        for projection in Projection::ALL {
            let matrix = layout.unpack(&record, projection).unwrap();
            let mean = |power| matrix.weights.iter().map(|w| w.powi(power)).sum::<f32>() / matrix.weights.len() as f32;
            let gain = (mean(2) * matrix.columns as f32).sqrt();
            assert!((0.3..2.0).contains(&gain), "{name} {projection:?}: gain {gain}");
            assert!(mean(1).abs() < 0.3 * mean(2).sqrt(), "{name} {projection:?}: mean {}", mean(1));
        }
    }
}
