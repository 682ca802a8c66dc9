//! Routers come from every kind of checkpoint, and never stand in a model's way.

use std::os::unix::fs::FileExt;

use ftgen::{Handover, LayerConfig, MemoryTensor, Model};
use ftgen_checkpoint::Router;

const HIDDEN: usize = 32;
const EXPERTS: usize = 4;

fn floats(name: &str, shape: &[usize], value: impl Fn(usize) -> f32) -> MemoryTensor {
    let bytes: Vec<_> = (0..shape.iter().product()).flat_map(|index| value(index).to_le_bytes()).collect();
    MemoryTensor::new(name, "f32", shape, bytes)
}

/// Expert `e`'s logit is channel `e` of the input.
fn weights(name: &str) -> MemoryTensor {
    floats(name, &[EXPERTS, HIDDEN], |index| f32::from(index % HIDDEN == index / HIDDEN))
}

fn model_with(router: impl IntoIterator<Item = MemoryTensor>) -> Model {
    let mut handover = Handover::new();
    handover.declare(2, &LayerConfig::new(HIDDEN, 32, EXPERTS, 2)).unwrap();
    let experts = [("gate_up", 64), ("down", 32)]
        .map(|(name, rows)| floats(&format!("layers.2.mlp.experts.{name}_proj"), &[EXPERTS, rows, 32], |_| 0.5));
    experts.into_iter().chain(router).for_each(|tensor| handover.push_tensor(tensor).unwrap());
    handover.finish().unwrap()
}

fn order(router: &Router) -> Vec<i32> {
    router.choose(&Vec::from_iter([3.0, 4.0, 1.0, 2.0].into_iter().chain([9.0; HIDDEN - EXPERTS])), EXPERTS)
}

#[test]
fn each_family_s_names_are_known_and_a_selection_bias_counts_after_the_sigmoid() {
    // The sigmoids are 0.95, 0.98, 0.73 and 0.88.
    let (plain, selected) = ([1, 0, 3, 2], [2, 1, 0, 3]);
    for (own, bias, expected) in [
        ("model.layers.2.mlp.gate.weight", "model.layers.2.mlp.gate.e_score_correction_bias", selected),
        (
            "model.layers.2.block_sparse_moe.gate.weight",
            "model.layers.2.block_sparse_moe.e_score_correction_bias",
            selected,
        ),
        ("model.layers.2.block_sparse_moe.router.layer.weight", "model.layers.2.mlp.shared_expert_gate.bias", plain),
        ("model.layers.2.mlp.router.weight", "model.layers.2.mlp.router.bias", plain),
        ("blk.2.ffn_gate_inp.weight", "blk.2.exp_probs_b.bias", selected),
        ("blk.2.ffn_gate_inp.weight", "blk.2.ffn_gate_inp.bias", plain),
    ] {
        let model = model_with([weights(own), floats(bias, &[EXPERTS], |expert| if expert == 2 { 0.5 } else { 0.0 })]);
        assert_eq!(order(&model.checkpoint.router(2).unwrap()), expected, "{bias}");
    }
}

#[test]
fn a_router_that_cannot_be_read_is_absent() {
    let name = "layers.2.mlp.gate.weight";
    for tensor in [
        floats(name, &[EXPERTS + 1, HIDDEN], |_| 0.0),
        MemoryTensor::new(name, "q8_0", &[EXPERTS, HIDDEN], vec![0; EXPERTS * 34]),
        MemoryTensor::new(name, "f32", &[EXPERTS, HIDDEN], vec![0; 7]),
        weights("layers.2.self_attn.gate.weight"),
    ] {
        assert!(model_with([tensor]).checkpoint.router(2).is_none());
    }
}

#[test]
fn a_packed_file_keeps_them_and_verify_checks_them() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bias) = (folder.path().join("packed"), |name| floats(name, &[EXPERTS], |expert| expert as f32));
    let version = || std::fs::read(&path).unwrap()[8];
    model_with([]).checkpoint.write_packed(&path, &|_| {}).unwrap();
    assert_eq!(version(), 1);

    let model = model_with([weights("blk.2.ffn_gate_inp.weight"), bias("blk.2.exp_probs_b.bias")]).checkpoint;
    model.write_packed(&path, &|_| {}).unwrap();
    let packed = || Model::open(&path).unwrap().checkpoint;
    assert!(version() == 2 && packed().router(2) == model.router(2) && packed().check_checksums(2).unwrap());

    let header_bytes = u32::from_le_bytes(std::fs::read(&path).unwrap()[12..16].try_into().unwrap());
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"damage", 48 + u64::from(header_bytes) + 10).unwrap();
    assert!(packed().router(2).is_none());
    assert!(packed().check_checksums(2).unwrap_err().to_string().contains("the router is damaged"));
}
