//! What a file says is used, known to be harmless, or the reason for a refusal.

use std::fs;

use ftgen_checkpoint::{Model, ModelOptions};
use ftgen_formats::Activation;
use serde_json::{Map, json};

use crate::decoding::assert_decodes_exactly;
use crate::support::{
    Case, assert_fails, assert_refused, assert_same_experts, copy_of, edit_config, edit_tensors, fixture, ftgen, open,
    read_tensors, report, scratch, succeed, write_tensors,
};

#[test]
fn other_writers_files_unpack_to_their_weights() {
    Case::all("dialects").for_each(|case| assert_decodes_exactly(&case));
    let top_ks = |case| open(&fixture(case)).layers().iter().map(|layer| layer.spec.top_k).collect::<Vec<_>>();
    assert_eq!((top_ks("dialects/pruned"), top_ks("dialects/pruned_in_lists")), (vec![2, 2, 1], vec![3, 1]));
    let stray = fixture("dialects/stray_key");
    assert_eq!(open(&stray.join("config.json")).layers()[0].spec.intermediate, 64);
}

#[test]
fn a_clamp_is_read_under_every_key() {
    for (case, limit) in [("ds4", 5.0), ("ds4_glm5", 5.0), ("absent_draft", 10.0)] {
        let model = open(&fixture(&format!("dialects/{case}")));
        assert_eq!(model.layers()[0].spec.activation, Activation::SiluClamped { limit }, "{case}");
    }
}

#[test]
fn naming_the_activation_does_not_drop_a_stated_clamp() {
    let copy = copy_of("dialects/pruned_in_lists");
    edit_config(copy.path(), |config| {
        (config["model_type"], config["swiglu_limits"]) = (json!("novel"), json!([0, 4]))
    });
    let inspect = |flags: &str| {
        let mut command = ftgen("inspect", copy.path());
        command.args(flags.split(' '));
        command
    };
    assert_fails(&mut inspect("--activation silu"), &["swiglu_limits", "a clamp of 4", "--limit"]);
    let layers = &report(&mut inspect("--activation silu_clamped"))["layers"];
    assert_eq!(
        [&layers[0]["activation"], &layers[1]["activation"]],
        [&json!({"kind": "silu"}), &json!({"kind": "silu_clamped", "limit": 4.0})]
    );
    assert_eq!(report(&mut inspect("--activation silu --limit 0"))["layers"][1]["activation"]["kind"], "silu");
    assert_fails(ftgen("inspect", fixture("families/inkling2")).args(["--activation", "silu"]), &["soft caps"]);
}

#[test]
fn an_unknown_key_or_tensor_is_refused_until_it_is_called_harmless() {
    let (with_key, with_tensor) = (copy_of("containers/floats"), copy_of("containers/floats"));
    edit_config(with_key.path(), |config| config["expert_activation_gain"] = json!(2));
    edit_tensors(with_tensor.path(), |tensors| {
        let (_, other) = read_tensors(with_tensor.path()).pop_first().unwrap();
        tensors.insert("model.layers.0.mlp.output_gain.weight".into(), other);
    });
    for (model, name) in [
        (with_key.path(), "expert_activation_gain"),
        (with_tensor.path(), "mlp.output_gain.weight"),
        (&fixture("refused/strange_key"), "expert_act_clamp"),
        (&fixture("refused/strange_tensor"), "ffn_gate_inp.output_gain"),
    ] {
        assert_refused(model, &[name, "--ignore"]);
        succeed(ftgen("inspect", model).args(["--ignore", name]));
    }
}

#[test]
fn inspect_shows_what_was_used() {
    let used = &report(&mut ftgen("inspect", fixture("families/deepseek_v4")))["used"];
    assert_eq!(used["keys"]["swiglu_limit"], "10.0");
    let has =
        |list: &str, end: &str| used[list].as_array().unwrap().iter().any(|name| name.as_str().unwrap().ends_with(end));
    assert!(has("tensors", "experts.*.w2.weight") && has("left_to_the_engine", "gate.weight"), "{used}");
}

#[test]
fn writers_that_cannot_be_told_apart_need_naming() {
    let named = |path: &std::path::Path, writer: &str| {
        let mut options = ModelOptions::default();
        options.writer = Some(writer.into());
        Model::open(path.to_str().unwrap(), &options).unwrap()
    };
    let merged = "refused/merged_gpt_oss";
    assert_refused(fixture(merged), &["Ollama", "--writer"]);
    assert_decodes_exactly(&Case::opened_as(merged, named(&fixture(merged), "ollama")));
    for (case, label, writer) in
        [("gptqmodel", "meta", "gptqmodel"), ("gptq_v1_asym", "autoround_version", "auto-round")]
    {
        let (case, output) = (format!("containers/{case}"), scratch());
        let copy = copy_of(&case);
        edit_config(copy.path(), |config| _ = config["quantization_config"].as_object_mut().unwrap().remove(label));
        assert_fails(
            ftgen("pack", copy.path()).arg("-o").arg(output.path().join("packed")),
            &["zero point", "--writer"],
        );
        assert_same_experts(&named(copy.path(), writer), &open(&fixture(&case)));
    }
}

#[test]
fn codes_that_would_pass_for_others_are_refused() {
    for (case, key, value, words) in [
        ("quark", "data_type", json!("mx_int4"), "mx_int4"),
        ("quark", "layer_quant_config", json!({"*": {"weight": {"dtype": "uint4"}}}), "uint4"),
        ("quark", "algo_config", json!([{"name": "rotation"}]), "rotates activations"),
        ("compressed_integers", "config_groups", json!({"a": {"weights": {"num_bits": 7}}}), "states 7 bits"),
    ] {
        let copy = copy_of(&format!("containers/{case}"));
        edit_config(copy.path(), |config| config["quantization_config"][key] = value);
        assert_refused(copy.path(), &[words]);
    }
}

#[test]
fn refusals_name_the_true_cause() {
    assert_refused(fixture("refused/fork_43"), &["type id 43", "fork"]);
    let copy = copy_of("containers/floats");
    edit_tensors(copy.path(), |tensors| {
        *tensors = std::mem::take(tensors)
            .into_iter()
            .map(|(name, tensor)| (name.replace("experts", "moe_bank"), tensor))
            .collect();
    });
    assert_refused(copy.path(), &["does not know this model's names", "moe_bank"]);
}

#[test]
fn the_index_decides_which_tensors_count_among_over_a_thousand_shards() {
    let (copy, original) = (copy_of("dialects/pruned"), fixture("dialects/pruned"));
    let mut stale = read_tensors(&original);
    stale.values_mut().for_each(|tensor| tensor.bytes.fill(0));
    write_tensors(&copy.path().join("stale.safetensors"), &stale);
    fs::rename(copy.path().join("model.safetensors"), copy.path().join("zz.safetensors")).unwrap();
    let mut map: Map<_, _> = stale.into_keys().map(|name| (name, json!("zz.safetensors"))).collect();
    for shard in 0..1100 {
        fs::hard_link(copy.path().join("stale.safetensors"), copy.path().join(format!("{shard}.safetensors"))).unwrap();
        map.insert(format!("other.{shard}"), json!(format!("{shard}.safetensors")));
    }
    fs::write(copy.path().join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    let packed = copy.path().join("packed");
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -Sn 1024; exec "$0" pack "$1" -o "$2""#]).arg(ftgen("pack", "").get_program());
    succeed(limited.arg(copy.path()).arg(&packed));
    assert_same_experts(&open(&packed), &open(&original));
}
