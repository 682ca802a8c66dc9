//! Products in FP8: their error, the exactness of their weights, and where they are not used.

use ftgen_formats::{Activation, Factor, LayerSpec, Projection};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::setup::Setup;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, Experts, Options, Precision};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{assert_accurate, assert_same_bits, each_matrix, mixed, model, records, uniform};
use rayon::prelude::*;

use crate::rig::{Rig, with_counts};

const EXACT_FORMATS: [&str; 5] = ["fp8_block", "fp8_e4m3", "mxfp4", "int4_sym", "int3_asym"];

/// Wide enough for the bound to hold for each token, with a short last step in both products.
fn wide(layer: LayerSpec) -> LayerSpec {
    LayerSpec { intermediate: 288, ..layer }
}

fn with_features() -> Vec<LayerSpec> {
    let gpt_oss = LayerSpec { activation: Activation::GptOss { alpha: 1.702, limit: 7.0 }, ..uniform("mxfp4") };
    let unlike = LayerSpec { weight_on_input: true, ..mixed(["int2_asym", "fp8_e4m3", "tq2_0"]) };
    vec![
        each_matrix(gpt_oss, |matrix| matrix.bias = true),
        each_matrix(uniform("int4_asym"), |matrix| matrix.permuted = true),
        each_matrix(unlike, |matrix| (matrix.factor, matrix.bias) = (Factor::PerRow, true)),
        uniform("fp8_block"),
    ]
}

on_cards! {
    [emulated = "sm_90"]
    fn whole_layers_meet_the_bound(card: &Card) {
        with_features().into_par_iter().map(wide).for_each(|layer| {
            let rig = Rig::new(card, &layer, Precision::Fp8, "height=16");
            let sample = with_counts(&layer, &[3, 0, 18, 1]);
            assert_eq!(rig.kernels.fallback(), None);
            let (y, expected) = (rig.run(&sample), reference::forward(&rig.records, &sample.step()).unwrap());
            // Each of the three products rounds its input by 2.7%.
            assert!(Accuracy::of(&y, &expected, layer.hidden).batch < 5e-2, "{}", layer.format_name());
            for sample in [sample.clone().with_outliers(&layer), sample.with_channels_against_weights(&rig.records)] {
                rig.check(&rig.run(&sample), &sample, "large values");
            }
        });
    }
}

/// Random experts in which every third block of the down matrix has scales of zero, and MXFP4's spread over 2^11.
fn with_uneven_scales(layer: &LayerSpec) -> Records {
    let plain = records(layer);
    let down = &plain.layout.down;
    let change = |expert: usize, record: &mut [u8]| {
        let mut rng = fastrand::Rng::with_seed(expert as u64);
        record.copy_from_slice(plain.record(expert));
        for (tile, block) in (0..down.tiles()).flat_map(|tile| (0..down.blocks()).map(move |block| (tile, block))) {
            let header = &mut record[down.block_offset(tile, block)..][..down.block.codes_offset];
            match (tile + block) % 3 {
                0 => header.fill(0),
                _ if down.spec.format.name == "mxfp4" => header.fill_with(|| rng.u8(115..=126)),
                _ => {}
            }
        }
        Ok(())
    };
    Records::build(layer, 0..layer.experts, change).unwrap()
}

/// The down product alone, for one expert. Its rows come back as bf16.
fn down_product(rig: &Rig, x: Vec<f32>) -> Vec<f32> {
    let hidden = rig.records.spec.hidden;
    let tokens = x.len() / hidden;
    let arrays = rig.upload(&Sample { x, ids: vec![0; tokens], weights: vec![1.0; tokens] });
    let (kernels, stream) = (&rig.kernels, &rig.stream);
    let workspace = rig.device.zeroed(kernels.workspace_bytes(tokens, 1)).unwrap();
    let arguments = kernels.arguments(&rig.work(&arrays), (&workspace).into()).unwrap();
    // SAFETY: the buffers outlive the wait, and each kernel follows those that it needs.
    unsafe {
        kernels.launch_sort(stream, &arguments).unwrap();
        kernels.launch_stage(stream, kernels.down(), &arguments).unwrap();
        kernels.launch_narrow(stream, kernels.down(), &arguments).unwrap();
        kernels.launch_gemm(stream, kernels.down(), &arguments).unwrap();
    }
    stream.synchronize().unwrap();
    let (all, first) = (workspace.read::<half::bf16>().unwrap(), (arguments.rows - workspace.ptr()) as usize / 2);
    let mut rows: Vec<_> = all[first..].iter().map(|value| value.to_f32()).collect();
    rows.truncate(tokens * hidden);
    rows
}

on_cards! {
    [emulated = "sm_89"]
    fn no_weight_is_rounded(card: &Card) {
        const WIDTH: usize = 672;
        // Each token has one input, which E4M3 holds exactly as its largest. The products are then the weights.
        let columns: Vec<_> = (0..WIDTH).step_by(13).collect();
        let size = |column: usize| [1.0, -0.125, 4096.0][column % 3];
        let one_input = |&column: &usize| (0..WIDTH).map(move |other| if other == column { size(column) } else { 0.0 });
        EXACT_FORMATS.par_iter().for_each(|format| {
            let layer = LayerSpec::uniform(format, [WIDTH, WIDTH, 1, 1]).unwrap();
            let mut rig = Rig::new(card, &layer, Precision::Fp8, "height=16");
            rig.records = with_uneven_scales(&layer);
            rig.resident.write(0, rig.records.bytes()).unwrap();
            let weights = rig.records.layout.unpack(rig.records.record(0), Projection::Down).unwrap().weights;
            let rows = down_product(&rig, columns.iter().flat_map(one_input).collect());
            for (&column, products) in columns.iter().zip(rows.chunks(WIDTH)) {
                for (row, product) in products.iter().enumerate() {
                    let (weight, found) = (weights[row * WIDTH + column], product / size(column));
                    // Half of bf16's last place, and what Hopper's sums cut off.
                    let is_close = (found - weight).abs() <= weight.abs() / 200.0 + 1e-11;
                    assert!(is_close, "{format}, row {row}, column {column}: {found} for {weight}");
                }
            }
        });
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_token_does_not_depend_on_the_others(card: &Card) {
        let layer = LayerSpec::uniform("mxfp4", [160, 64, 4, 2]).unwrap();
        let rig = Rig::new(card, &layer, Precision::Fp8, "height=48");
        let mut sample = with_counts(&layer, &[1, 20, 40, 71]);
        let (together, arrays) = (rig.run(&sample), rig.upload(&sample));
        rig.check(&together, &sample, "every height");
        rig.run_work(&rig.work(&arrays), 7);
        assert_same_bits(&arrays.y(), &together, "in chunks");
        sample.x[5] = f32::NAN;
        sample.x[160..320].fill(0.0);
        let changed = rig.run(&sample);
        assert!(changed[..160].iter().all(|y| y.is_nan()) && changed[160..320].iter().all(|&y| y == 0.0));
        assert_same_bits(&changed[320..], &together[320..], "beside a NaN");
    }
}

/// The error of a prompt, and what the report says of FP8.
fn prompt(mut experts: Experts, layer: &LayerSpec) -> (f64, Vec<String>) {
    let records = ftgen_runtime::load::records(&model(std::slice::from_ref(layer)), &Options::default(), &|_| {});
    let (records, sample) = (records.unwrap().remove(0), Sample::new(layer, 70, 1));
    let mut y = vec![f32::NAN; sample.x.len()];
    experts.forward(0, &sample.step(), &mut y).unwrap();
    assert_accurate(&y, &records, &sample.step(), Precision::Fp8, "a prompt");
    let error = Accuracy::of(&y, &reference::forward(&records, &sample.step()).unwrap(), layer.hidden).batch;
    (error, experts.report().unwrap().fallbacks.into_iter().filter(|note| note.contains("FP8")).collect())
}

#[test]
fn the_report_says_where_fp8_is_not_used() {
    let cases = [
        ("sm_89", "fp8_block", Backend::Offload, None),
        ("sm_89", "q4_0", Backend::Gpu, Some("prompts in q4_0 are multiplied in bf16")),
        ("sm_86", "fp8_block", Backend::Gpu, Some("prompts in fp8_block are multiplied in bf16")),
        ("sm_89", "fp8_block", Backend::Cpu, Some("nothing is multiplied in FP8")),
    ];
    cases.into_par_iter().for_each(|(architecture, format, backend, note)| {
        let (layer, mut options) = (LayerSpec::uniform(format, [128, 128, 4, 2]).unwrap(), Options::default());
        (options.backend, options.precision, options.slots) = (backend, Precision::Fp8, Some(2));
        let experts = Card::emulated(architecture).load(&model(std::slice::from_ref(&layer)), &options);
        let (error, notes) = prompt(experts, &layer);
        assert_eq!(error > Precision::Fast.tolerance(), note.is_none(), "{architecture}, {format}: {error}");
        assert_eq!(notes.len(), note.iter().len(), "{notes:?}");
        assert!(note.is_none_or(|note| notes[0].starts_with(note)), "{notes:?}");
    });
}

#[test]
fn a_bundle_without_fp8_serves_with_its_fast_kernels() {
    let (card, layer) = (Card::emulated("sm_89"), LayerSpec::uniform("fp8_block", [128, 128, 4, 2]).unwrap());
    let (model, mut options) = (model(std::slice::from_ref(&layer)), Options::default());
    (options.backend, options.slots) = (Backend::Hybrid, Some(2));
    let bundle = card.bundle(&card.setup(&model, &options).keys());
    options.precision = Precision::Fp8;
    let setup = Setup::choose_on(|_| Ok(card.device().clone()), &model, &options, Some(&bundle)).unwrap();
    let (error, notes) = prompt(Experts::load_for(setup, &model, &bundle, &|_| {}).unwrap(), &layer);
    assert!(error < Precision::Fast.tolerance() && notes.len() == 1, "{error}, {notes:?}");
}
