//! Files as people have them.

use std::fs;
use std::os::unix::fs::symlink;

use ftgen_formats::Activation;

use crate::support::{
    assert_same_experts, copy_of, edit_bytes, edit_tensors, entries, fixture, ftgen, open, read_tensors, scratch,
    succeed, write_tensors,
};

#[test]
fn a_config_may_be_saved_by_python_or_by_windows() {
    let original = open(&fixture("families/deepseek_v4"));
    let copy = copy_of("families/deepseek_v4");
    let extras = r#"{"a": NaN, "b": [-Infinity, Infinity, -1], "é": "say \"NaN\" \\", "#;
    let text = fs::read_to_string(copy.path().join("config.json")).unwrap().replacen('{', extras, 1);
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(copy.path().join("config.json"), bytes).unwrap();
        assert_eq!(open(copy.path()).layers(), original.layers());
        assert_eq!(open(&copy.path().join("config.json")).layers(), original.layers());
    }
}

#[test]
fn an_infinite_limit_is_no_clamp() {
    for infinity in ["Infinity", r#"{"__float__": "Infinity"}"#, "0"] {
        let copy = copy_of("families/deepseek_v4");
        edit_bytes(&copy.path().join("config.json"), |bytes| {
            let text = String::from_utf8_lossy(bytes);
            *bytes = text.replace(r#""swiglu_limit": 10.0"#, &format!(r#""swiglu_limit": {infinity}"#)).into();
        });
        assert_eq!(open(copy.path()).layers()[0].spec.activation, Activation::Silu);
    }
}

/// As in the hub cache, whose blobs' names say nothing.
#[test]
fn files_may_be_links_in_a_folder_with_spaces_and_accents() {
    for case in ["families/qwen3_moe", "ggml_types/sharded"] {
        let (root, original) = (scratch(), open(&fixture(case)));
        let folder = root.path().join("mes modèles à moi");
        fs::create_dir(&folder).unwrap();
        for (blob, file) in entries(&fixture(case)).iter().enumerate() {
            fs::copy(file, root.path().join(blob.to_string())).unwrap();
            symlink(format!("../{blob}"), folder.join(file.file_name().unwrap())).unwrap();
        }
        assert_same_experts(&open(&folder), &original);
        assert_eq!(succeed(ftgen("inspect", ".").current_dir(&folder)), succeed(&mut ftgen("inspect", fixture(case))));
    }
}

#[test]
fn any_gguf_shard_opens_the_model() {
    let (shards, whole) = (entries(&fixture("ggml_types/sharded")), open(&fixture("ggml_types/sharded")));
    assert!(shards.len() > 2);
    shards.iter().for_each(|shard| assert_same_experts(&open(shard), &whole));
}

#[test]
fn a_safetensors_file_opens_its_folder() {
    let folder = fixture("containers/awq");
    assert_same_experts(&open(&folder.join("model.safetensors")), &open(&folder));
}

#[test]
fn one_expert_s_tensors_may_lie_in_different_shards_with_no_index() {
    let copy = copy_of("containers/modelopt");
    let (scales, rest) = read_tensors(copy.path()).into_iter().partition(|(name, _)| name.contains("scale"));
    fs::remove_file(copy.path().join("model.safetensors")).unwrap();
    write_tensors(&copy.path().join("scales.safetensors"), &scales);
    write_tensors(&copy.path().join("weights.safetensors"), &rest);
    assert_same_experts(&open(copy.path()), &open(&fixture("containers/modelopt")));
}

#[test]
fn every_prefix_resolves_and_draft_and_vision_experts_are_left_out() {
    let original = open(&fixture("containers/floats"));
    for prefix in ["", "model.language_model.", "language_model.model.", "backbone."] {
        let copy = copy_of("containers/floats");
        edit_tensors(copy.path(), |tensors| {
            tensors.clear();
            let main = format!("{prefix}layers.0.");
            for layer in [&main, "mtp.layers.0.", "model.layers.1.", "model.visual.layers.0."] {
                for (name, mut tensor) in read_tensors(&fixture("containers/floats")) {
                    tensor.bytes.iter_mut().filter(|_| layer != main).for_each(|byte| *byte = 0);
                    tensors.insert(name.replace("model.layers.0.", layer), tensor);
                }
            }
        });
        assert_same_experts(&open(copy.path()), &original);
    }
}

#[test]
fn a_quantization_config_may_lie_beside_the_config_or_within_text_config() {
    let original = open(&fixture("containers/gptq_act_order"));
    let copy = copy_of("containers/gptq_act_order");
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(copy.path().join("config.json")).unwrap()).unwrap();
    let nested = serde_json::json!({"model_type": "a_vision_wrapper", "hidden_size": 7, "text_config": config});
    fs::write(copy.path().join("config.json"), nested.to_string()).unwrap();
    assert_same_experts(&open(copy.path()), &original);

    let mut quantization = config.as_object_mut().unwrap().remove("quantization_config").unwrap();
    quantization.as_object_mut().unwrap().remove("quant_method");
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    fs::write(copy.path().join("quantize_config.json"), quantization.to_string()).unwrap();
    assert_same_experts(&open(copy.path()), &original);
}
