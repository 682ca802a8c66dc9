//! Unpacked weights are exactly what each format's owner decodes.

use std::collections::BTreeSet;

use ftgen::{MemoryTensor, ModelOptions};
use ftgen_checkpoint::Model;
use ftgen_formats::{Format, GgmlType, LayerSpec, Restorer};

use crate::support::{Case, assert_same_experts, entries, fixture, matrices, open, read_tensors, records};

/// Equality of floats is equality of bits, except that the two zeros are one.
pub fn assert_decodes_exactly(case: &Case) {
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

#[test]
fn every_format_and_reader_has_a_fixture() {
    let names = |group| matrices(group).into_iter().map(|matrix| matrix.format.name).collect::<BTreeSet<_>>();
    let (ggml, containers) = (names("ggml_types"), names("containers"));
    GgmlType::ALL.iter().for_each(|kind| assert!(ggml.contains(kind.format), "{}", kind.format));
    Format::names().for_each(|name| assert!(ggml.contains(name) || containers.contains(name), "{name}"));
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

#[test]
fn records_restore_to_the_rows_that_ggml_stored() {
    let mut restored = BTreeSet::new();
    for case in Case::all("ggml_types") {
        let files = entries(&fixture(&case.name)).into_iter().map(|path| std::fs::read(path).unwrap());
        let file = files.collect::<Vec<_>>().concat();
        for layer in case.model.layers() {
            let records = records(&case.model, layer.number);
            for (_, matrix) in records.layout.matrices().filter(|(_, matrix)| Restorer::knows(&matrix.spec.format)) {
                let format = &matrix.spec.format;
                let kind = GgmlType::ALL.iter().find(|kind| kind.format == format.name);
                let row_bytes = kind.map_or(matrix.columns * format.bits_per_weight() as usize / 8, |kind| {
                    matrix.columns / kind.columns * kind.bytes
                });
                let mut rows = vec![0xa5; matrix.rows * row_bytes];
                Restorer::new(matrix).restore(records.record(0), &mut rows);
                // NVFP4 ignores its scales' signs, and reads their NaN as zero.
                let is_scale = |place: usize| format.name == "nvfp4" && place % 36 < 4;
                let meant = |(place, &byte): (usize, &u8)| if is_scale(place) { (byte & 0x7f) % 0x7f } else { byte };
                let matches = |stored: &[u8]| {
                    stored[4..12] == rows[4..12] && stored.iter().enumerate().map(meant).eq(rows.iter().copied())
                };
                assert!(file.windows(rows.len()).any(matches), "{} in {}", format.name, case.name);
                restored.insert(format.name.clone());
            }
        }
    }
    assert_eq!(restored.len(), GgmlType::ALL.len() - 1 + 3, "all but tq1_0, and three floats: {restored:?}");
}
