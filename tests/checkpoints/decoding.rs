//! Unpacked weights are exactly what each format's owner decodes, and kernels run every variety of descriptor.

use std::collections::BTreeSet;

use ftgen::{Backend, MemoryTensor, ModelOptions, Options};
use ftgen_checkpoint::Model;
use ftgen_formats::{Format, GgmlType, LayerSpec, MatrixSpec};
use ftgen_runtime::reference::Sample;
use ftgen_testkit::layers::assert_accurate;

use crate::support::{Case, assert_same_experts, fixture, open, read_tensors, records};

/// Equality of floats is equality of bits, except that the two zeros are one.
fn assert_decodes_exactly(case: &Case) {
    case.assert_formats();
    for layer in case.model.layers() {
        let records = records(&case.model, layer.number);
        for (projection, spec) in layer.spec.matrices() {
            let label = format!("{} layer {} {projection:?} in {}", case.name, layer.number, spec.format.name);
            let unpack = |expert| records.layout.unpack(records.record(expert), projection).unwrap();
            let (weights, biases): (Vec<_>, Vec<_>) =
                (0..layer.spec.experts).map(unpack).map(|matrix| (matrix.weights, matrix.bias)).unzip();
            let (weights, expected) = (weights.concat(), case.floats(layer.number, projection.name()).unwrap());
            assert_eq!(weights.len(), expected.len(), "{label}");
            if let Some(at) = weights.iter().zip(&expected).position(|(ours, theirs)| ours != theirs) {
                panic!("{label}: weight {at} is {:e}, not {:e}", weights[at], expected[at]);
            }
            let bias = case.floats(layer.number, &format!("{}_bias", projection.name()));
            assert_eq!(spec.bias.then(|| biases.concat()), bias, "{label}");
        }
    }
}

#[test]
fn ggml_types_unpack_to_what_ggml_decodes() {
    Case::all("ggml_types").for_each(|case| assert_decodes_exactly(&case));
}

#[test]
fn safetensors_containers_unpack_to_what_their_owners_decode() {
    Case::all("containers").for_each(|case| assert_decodes_exactly(&case));
}

fn matrices(group: &str) -> Vec<MatrixSpec> {
    let layers = Case::all(group).flat_map(|case| case.model.layers().to_vec());
    layers.flat_map(|layer| layer.spec.matrices().map(|(_, matrix)| matrix.clone()).collect::<Vec<_>>()).collect()
}

#[test]
fn every_format_and_reader_has_a_fixture() {
    let names = |group| matrices(group).into_iter().map(|matrix| matrix.format.name).collect::<BTreeSet<_>>();
    let (ggml, containers) = (names("ggml_types"), names("containers"));
    GgmlType::ALL.iter().for_each(|kind| assert!(ggml.contains(kind.format), "{}", kind.format));
    Format::names().for_each(|name| assert!(ggml.contains(name) || containers.contains(name), "{name}"));
}

/// Layers with synthetic weights, because the fixtures' scales are far wider than a model's.
fn assert_runs_on_the_cpu(specs: Vec<LayerSpec>, sample: impl Fn(&LayerSpec) -> Sample) {
    let model = ftgen::Model { checkpoint: Model::synthetic(specs, 3).unwrap() };
    let mut options = Options::default();
    (options.backend, options.threads) = (Backend::Cpu, Some(1));
    let mut experts = ftgen::load(&model, &options).unwrap();
    for layer in model.checkpoint.layers() {
        let sample = sample(&layer.spec);
        let mut y = vec![0.0; sample.x.len()];
        experts.forward(layer.number, &sample.step(), &mut y).unwrap();
        let label = format!("{:?}", layer.spec);
        assert_accurate(&y, &records(&model.checkpoint, layer.number), &sample.step(), options.precision, &label);
    }
}

/// The kernels' own tests cover the catalog; checkpoints also vary widths, groups, scale types and factors.
#[test]
fn the_cpu_runs_every_descriptor_that_checkpoints_vary() {
    let mut varied = Vec::new();
    for matrix in matrices("containers") {
        let is_named = MatrixSpec::named(&matrix.format.name).is_ok_and(|named| named == matrix);
        if !is_named && !varied.contains(&matrix) {
            varied.push(matrix);
        }
    }
    let base = LayerSpec::uniform("bf16", [384, 192, 2, 2]).unwrap();
    let layer = |three: &[MatrixSpec]| {
        let [gate, up, down] = [0, 1, 2].map(|index| three[index % three.len()].clone());
        LayerSpec { gate: Some(gate), up, down, ..base.clone() }
    };
    assert_runs_on_the_cpu(varied.chunks(3).map(layer).collect(), |spec| Sample::new(spec, 3, 1));
}

/// A granule of such activations sums to more than the largest f16, the type of these formats' scales and mins.
#[test]
fn activations_in_the_thousands_overflow_nothing() {
    let specs = ["q4_1", "q4_k", "f16"].map(|format| LayerSpec::uniform(format, [256, 256, 2, 2]).unwrap());
    assert_runs_on_the_cpu(specs.into(), |spec| {
        let mut sample = Sample::new(spec, 3, 2);
        sample.x.iter_mut().for_each(|x| *x *= 150.0);
        sample
    });
}

#[test]
fn tensors_in_memory_pack_like_their_file() {
    for case in ["containers/modelopt", "containers/compressed_floats", "containers/qwen3_vl_moe_bf16"] {
        let stored = open(&fixture(case));
        let LayerSpec { hidden, intermediate, experts, top_k, .. } = stored.layers()[0].spec;
        let tensors = read_tensors(&fixture(case)).into_iter();
        let tensors =
            tensors.map(|(name, own)| MemoryTensor::new(&name, &own.dtype.to_string(), &own.shape, own.bytes));
        let mut options = ModelOptions::default();
        options.activation = Some("silu".into());
        let model = Model::from_tensors([hidden, intermediate, experts, top_k], tensors.collect(), &options).unwrap();
        assert_same_experts(&model, &stored);
    }
}

#[test]
fn tensors_in_memory_are_checked() {
    let refusal = |activation: Option<&str>, name, bytes| {
        let mut options = ModelOptions::default();
        options.activation = activation.map(Into::into);
        let tensors = vec![MemoryTensor::new(name, "q8_0", &[2, 32, 32], vec![0; bytes])];
        Model::from_tensors([32, 32, 2, 1], tensors, &options).err().unwrap().to_string()
    };
    let (down, bytes) = ("layers.0.experts.down_proj", 2 * 32 * 34);
    assert!(refusal(None, down, bytes).contains("need an activation"));
    assert!(refusal(Some("silu"), down, bytes - 1).contains("2175 bytes"));
    assert!(refusal(Some("silu"), down, bytes).contains("no gate matrix"));
    assert!(refusal(Some("silu"), "down", bytes).contains("no tensor is named like an expert's"));
}
