//! What cannot be run is refused with its cause, never misread.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{
    Tensors, assert_fails, assert_refused, copy_of, edit_bytes, edit_config, edit_tensors, entries, fixture, ftgen,
    position, report, scratch,
};

const EXPERT: &str = "model.layers.0.mlp.experts.1";
const GGUF: &str = "ggml_types/small";

#[track_caller]
fn config_is_refused(case: &str, key: &str, value: Value, words: &[&str]) {
    let copy = copy_of(case);
    edit_config(copy.path(), |config| *key.split('.').fold(config, |object, key| &mut object[key]) = value);
    assert_refused(copy.path(), words);
}

#[track_caller]
fn tensors_are_refused(case: &str, edit: impl FnOnce(&mut Tensors), words: &[&str]) {
    let copy = copy_of(case);
    edit_tensors(copy.path(), edit);
    assert_refused(copy.path(), words);
}

/// For what only the weights show. `pack` must leave nothing behind.
#[track_caller]
fn packing_is_refused(model: &Path, words: &[&str]) {
    let output = scratch();
    assert_fails(ftgen("pack", model).arg("-o").arg(output.path().join("packed")), words);
    assert!(entries(output.path()).is_empty());
}

#[track_caller]
fn gguf_is_refused(edit: impl FnOnce(&mut Vec<u8>), words: &[&str]) {
    let copy = copy_of(GGUF);
    edit_bytes(&copy.path().join("model.gguf"), edit);
    assert_refused(copy.path().join("model.gguf"), words);
}

fn replace_all(bytes: &mut [u8], old: &str, new: &str) {
    while let Some(at) = bytes.windows(old.len()).position(|window| window == old.as_bytes()) {
        bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
    }
}

#[test]
fn what_stands_in_for_a_download_says_so() {
    for (case, file) in [("containers/floats", "model.safetensors"), (GGUF, "model.gguf")] {
        let copy = copy_of(case);
        let path = copy.path().join(file);
        edit_bytes(&path, |bytes| bytes.truncate(bytes.len() - 100));
        assert_refused(copy.path(), &[file, "truncated", "download"]);
        edit_bytes(&path, |bytes| bytes.truncate(100));
        assert_refused(copy.path(), &[file, "truncated"]);
        fs::write(&path, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n").unwrap();
        assert_refused(copy.path(), &[file, "Git LFS pointer"]);
        fs::write(&path, "<!DOCTYPE html><html>Sign in</html>").unwrap();
        assert_refused(copy.path(), &[file, "this is not a"]);
        fs::write(&path, "").unwrap();
        assert_refused(copy.path(), &[file, "empty"]);
        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink("../blobs/gone", &path).unwrap();
        assert_refused(copy.path(), &[file, "link to a missing file"]);
    }
}

#[test]
fn a_missing_shard_is_named() {
    for (case, mark) in
        [("families/qwen3_moe", "00002-of"), ("ggml_types/sharded", "00001-of"), ("ggml_types/sharded", "00003-of")]
    {
        let copy = copy_of(case);
        let shard = entries(copy.path()).into_iter().find(|path| path.to_string_lossy().contains(mark)).unwrap();
        fs::remove_file(&shard).unwrap();
        assert_refused(copy.path(), &[shard.file_name().unwrap().to_str().unwrap(), "is missing"]);
    }
}

#[test]
fn an_index_cannot_lead_out_of_the_folder() {
    let (copy, outside) = (copy_of("families/qwen3_moe"), fixture("containers/floats").join("model.safetensors"));
    for name in [outside.to_str().unwrap(), "../model.safetensors"] {
        let index = json!({"weight_map": {"a": name}});
        fs::write(copy.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        assert_refused(copy.path(), &["outside the model's folder"]);
    }
}

#[test]
fn what_is_no_model_says_so() {
    let folder = scratch();
    assert_refused(folder.path(), &["no config.json"]);
    assert_refused(folder.path().join("absent.gguf"), &["absent.gguf", "no file or folder"]);
    assert_refused("qwen9", &["no preset", "qwen3.6-35b-a3b"]);
    fs::copy(fixture("containers/floats").join("config.json"), folder.path().join("config.json")).unwrap();
    assert_refused(folder.path(), &["no model.safetensors", "synthetic"]);
    fs::write(folder.path().join("config.json"), "{\"model_type\": ").unwrap();
    assert_refused(folder.path(), &["config.json", "line 1"]);
    assert_refused(fixture("refused/dense"), &["\"llama\" model is dense", "no MoE layers"]);
    config_is_refused("families/gemma4", "text_config.enable_moe_block", json!(false), &["is dense"]);
    gguf_is_refused(
        |bytes| [("_exps", "_xxxx"), ("_inp", "_xxx")].iter().for_each(|(old, new)| replace_all(bytes, old, new)),
        &["is dense"],
    );
}

#[test]
fn an_unknown_architecture_needs_its_activation_named() {
    let bare = scratch();
    let foreign = bare.path().join("config.json");
    fs::write(&foreign, r#"{"model_type": "nested", "ffn_config": {"moe_num_experts": 16}}"#).unwrap();
    assert_refused(&foreign, &["architecture \"nested\"", "none of the keys num_experts"]);

    let (folder, gguf) = (copy_of("containers/floats"), copy_of(GGUF));
    edit_config(folder.path(), |config| config["model_type"] = json!("novel\n\"); x"));
    edit_bytes(&gguf.path().join("model.gguf"), |bytes| replace_all(bytes, "qwen3moe", "novelmoe"));
    for model in [folder.path(), gguf.path()] {
        assert_refused(model, &["architecture \"novel", "--activation"]);
        let layer = &report(ftgen("inspect", model).args(["--activation", "gelu_tanh"]))["layers"][0];
        assert_eq!(layer["activation"]["kind"], "gelu_tanh");
        assert_fails(ftgen("inspect", model).args(["--activation", "relu2"]), &["relu2 has no gate"]);
    }
}

#[test]
fn math_that_ftgen_lacks_is_named() {
    let case = "containers/floats";
    config_is_refused(case, "model_type", json!("dbrx"), &["dbrx", "in one matrix"]);
    config_is_refused(case, "model_type", json!("muse_spark"), &["norm after each expert"]);
    config_is_refused(case, "hidden_act", json!("gelu"), &["activation \"gelu\""]);
    config_is_refused(case, "swiglu_limit", json!(7), &["a clamp of 7", "--limit"]);
    config_is_refused("families/gpt_oss", "swiglu_limit", json!("NaN"), &["finite"]);
}

#[test]
fn a_config_that_is_not_the_weights_own_is_refused() {
    let case = "containers/floats";
    config_is_refused(case, "hidden_size", json!(256), &["gate_proj.weight", "[192, 384]", "[192, 256]"]);
    config_is_refused(case, "num_experts", json!(3), &["expert 2 has no gate"]);
    config_is_refused("families/mixtral", "num_local_experts", json!(3), &["has 3 experts", "experts.3."]);
    config_is_refused(case, "num_hidden_layers", json!(2), &["layer 1", "missing"]);
    config_is_refused(case, "num_experts_per_tok", Value::Null, &["has no num_experts_per_tok"]);
    config_is_refused(case, "hidden_size", json!(-5), &["hidden_size", "-5"]);
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let case = "containers/floats";
    config_is_refused(case, "hidden_size", json!(1u64 << 62), &["hidden size", "65536"]);
    config_is_refused(case, "moe_intermediate_size", json!(200), &["multiple of 32"]);
    config_is_refused(case, "num_experts", json!(1u64 << 40), &["the limit is 1 to 4096"]);
    config_is_refused(case, "num_experts_per_tok", json!(3), &["3 experts per token"]);
    config_is_refused(case, "num_hidden_layers", json!(1u64 << 40), &["the limit is 1024"]);
    gguf_is_refused(|bytes| bytes[8..16].fill(0xff), &["tensors; the limit is"]);
    gguf_is_refused(|bytes| bytes[16..24].fill(0xff), &["keys; the limit is"]);
    gguf_is_refused(|bytes| bytes[24..32].fill(0xff), &["bytes in a name"]);
}

#[test]
fn foreign_gguf_files_are_named() {
    assert_refused(fixture("refused/fork"), &["ffn_gate_exps.weight", "type id 139", "ik_llama.cpp"]);
    gguf_is_refused(|bytes| bytes[4] = 9, &["GGUF version 9"]);
    gguf_is_refused(|bytes| bytes[4..8].reverse(), &["big-endian"]);
    gguf_is_refused(|bytes| replace_all(bytes, "ffn_down_exps", "ffn_xxxx_exps"), &["layer 1", "down", "missing"]);
    gguf_is_refused(|bytes| replace_all(bytes, "embedding_length", "embedding_xxxxxx"), &["qwen3moe.embedding_length"]);
    let name = "blk.1.ffn_up_exps.weight";
    // The type follows the name, the count of dimensions and the three of them.
    let retype = |bytes: &mut Vec<u8>| {
        let at = position(bytes, name) + name.len() + 4 + 3 * 8;
        bytes[at] = 77;
    };
    gguf_is_refused(retype, &[name, "unknown type id 77"]);
}

#[test]
fn missing_and_strange_tensors_are_named() {
    let remove =
        |suffix: &'static str| move |tensors: &mut Tensors| _ = tensors.remove(&format!("{EXPERT}.{suffix}")).unwrap();
    tensors_are_refused("containers/floats", remove("up_proj.weight"), &["missing", "expert 1 has no up matrix"]);
    tensors_are_refused(
        "containers/modelopt",
        remove("up_proj.weight_scale_2"),
        &["missing", "1.up_proj", "weight_scale_2"],
    );
    tensors_are_refused("containers/fp8_block", remove("up_proj.weight_scale_inv"), &["missing", "weight_scale"]);
    tensors_are_refused("containers/awq", remove("down_proj.qzeros"), &["missing", "qzeros"]);
    let rename = |from: &'static str, to: &'static str| {
        move |tensors: &mut Tensors| {
            let tensor = tensors.remove(&format!("{EXPERT}.{from}")).unwrap();
            tensors.insert(format!("{EXPERT}.{to}"), tensor);
        }
    };
    let case = "containers/modelopt";
    tensors_are_refused(
        case,
        rename("up_proj.weight_scale_2", "up_proj.pre_quant_scale"),
        &["up_proj.pre_quant_scale"],
    );
    tensors_are_refused(case, rename("up_proj.weight_scale_2", "post_norm.weight"), &["post_norm.weight"]);
    tensors_are_refused(
        case,
        rename("up_proj.weight_scale_2", "up_proj.weight_global_scale"),
        &["not quantized alike"],
    );
    tensors_are_refused(case, rename("up_proj.weight", "gate_up_proj.weight"), &["in two ways"]);
}

#[test]
fn quantization_that_ftgen_would_misread_is_named() {
    let refused =
        |case, key, value, words| config_is_refused(case, &format!("quantization_config{key}"), value, &[words]);
    refused("containers/awq", ".version", json!("gemv"), "awq layout \"gemv\"");
    refused("containers/awq", ".quant_method", json!("hqq"), "method \"hqq\"");
    refused("containers/awq", "", Value::Null, "whether it is GPTQ or AWQ");
    refused("containers/gptq_v2", ".checkpoint_format", json!("marlin"), "layout \"marlin\"");
    refused("containers/gptq_v2", ".dynamic", json!({"x": {"group_size": 120}}), "no one group size");
    let rotation = json!({"config_groups": {"v": {"apply": [{"location": "input"}]}}});
    refused("containers/compressed_floats", ".transform_config", rotation, "rotates activations");
}

#[test]
fn a_config_that_the_weights_contradict_is_refused_at_loading() {
    for (case, key, value, words) in [
        ("containers/gptq_v2", "sym", json!(true), "declared symmetric"),
        ("containers/gptq_act_order", "desc_act", json!(false), "g_idx is out of order"),
    ] {
        let copy = copy_of(case);
        edit_config(copy.path(), |config| config["quantization_config"][key] = value);
        packing_is_refused(copy.path(), &["qweight", words]);
    }
}

#[test]
fn numbers_that_are_not_finite_are_refused_by_name() {
    let all_ones = [0xff; 4];
    for (case, tensor, bytes, words) in [
        ("modelopt", "up_proj.weight_scale", &all_ones[..1], "a scale is NaN"),
        ("modelopt", "up_proj.weight_scale_2", &all_ones, "the global scale is NaN"),
        ("compressed_floats", "up_proj.weight_global_scale", &[0; 4], "reciprocal is NaN or infinite"),
        ("deepseek_v4", "up_proj.scale", &all_ones[..1], "a scale is NaN"),
        ("fp8_block", "up_proj.weight_scale_inv", &all_ones[..1], "a scale is NaN"),
        ("fp8_block", "up_proj.weight", &[0x7f], "an FP8 weight is NaN"),
        ("awq", "up_proj.scales", &[0, 0x7c], "a scale is NaN or infinite"),
        ("gptq_act_order", "up_proj.g_idx", &all_ones, "128 columns in each group"),
    ] {
        let copy = copy_of(&format!("containers/{case}"));
        edit_tensors(copy.path(), |tensors| {
            tensors.get_mut(&format!("{EXPERT}.{tensor}")).unwrap().bytes[..bytes.len()].copy_from_slice(bytes);
        });
        packing_is_refused(copy.path(), &[&format!("{EXPERT}.up_proj"), words]);
    }
}

#[test]
fn stored_weights_are_never_converted() {
    let model = fixture("containers/awq");
    assert_fails(ftgen("inspect", &model).args(["--format", "q4_0"]), &["int4_asym", "as stored"]);
    assert_eq!(report(ftgen("inspect", &model).args(["--format", "INT4_asym"]))["synthetic"], false);
}
