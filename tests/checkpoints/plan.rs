//! `ftgen plan`

use std::fs;

use ftgen_checkpoint::HubName;
use serde_json::{Value, json};

use crate::support::{fixture, ftgen, open, report, scratch, succeed};

#[test]
fn a_model_s_parts_go_where_there_is_room() {
    let folder = scratch();
    let file = folder.path().join("it's mine.gguf");
    fs::copy(fixture("ggml_types/small").join("model.gguf"), &file).unwrap();
    let plan =
        |ram: &str, vram: &str| report(ftgen("plan", &file).args(["--ram", ram, "--vram", vram]))["plans"][0].clone();
    let on_cpu = plan("8G", "0");
    assert_eq!((&on_cpu["backend"], &on_cpu["fits"]), (&json!("cpu"), &json!(true)));
    assert_eq!(on_cpu["experts"]["bytes"], report(&mut ftgen("inspect", &file))["total_bytes"]);
    // Three dense matrices of 32 x 64 and a draft layer's two experts, in Q8_0, and a router.
    assert_eq!(on_cpu["other_weights"]["bytes"], 5 * 32 * 2 * 34 + 2 * 64 * 4);
    assert!(on_cpu["command"].as_str().unwrap().ends_with("it's mine.gguf\" -c 8192"), "{on_cpu}");
    assert_eq!(plan("8G", "8G")["backend"], "gpu");
    assert_eq!(plan("512M", "0")["command"], Value::Null);

    let bytes = |part: &str| on_cpu[part]["bytes"].as_u64().unwrap();
    let hybrid = plan("8G", &format!("{}B", (1 << 30) + bytes("other_weights") + bytes("experts") / 4));
    assert_eq!((&hybrid["backend"], &hybrid["cached"]), (&json!("hybrid"), &json!(0.25)));
    assert!(hybrid["command"].as_str().unwrap().ends_with("--cpu-moe"));
    let on_disk = plan(&format!("{}B", on_cpu["ram_bytes"].as_u64().unwrap() - 1), "0");
    assert!(on_disk["command"].is_null() && on_disk["disk_command"].as_str().unwrap().contains("--packed-copy"));
    assert!(succeed(ftgen("plan", &file).args(["--ram", "512M"])).contains("does not fit"));
}

#[test]
fn the_kv_cache_follows_the_kind_of_attention() {
    let cache = |case: &str| open(&fixture(&format!("families/{case}"))).description().kv_cache.unwrap();
    // Four layers, keys and values, two heads of 48, and two bytes.
    assert_eq!((cache("mixtral").bytes_for(10), cache("mixtral").is_rough), (10 * 4 * 2 * 2 * 48 * 2, false));
    // A latent of 16, and 64 for the positions.
    assert_eq!(cache("deepseek_v3").bytes_for(10), 10 * 4 * (16 + 64) * 2);
    // Every other layer sees 128 tokens.
    assert_eq!(cache("gpt_oss").bytes_for(1000), (1000 + 128) * 2 * 2 * 2 * 64 * 2);
    assert!(cache("qwen3_next").is_rough);
}

#[test]
fn hub_names_are_taken_as_people_paste_them() {
    let parts = |name| {
        HubName::parse(name).map(|HubName { repository, revision, file, tag }| json!([repository, revision, file, tag]))
    };
    for (name, expected) in [
        ("a/b:Q4_K_M", json!(["a/b", null, null, "Q4_K_M"])),
        ("hf.co/a/b:q8_0", json!(["a/b", null, null, "q8_0"])),
        ("https://huggingface.co/a/b/?library=x", json!(["a/b", null, null, null])),
        ("https://huggingface.co/a/b/tree/main/UD-Q2_K", json!(["a/b", "main", null, "UD-Q2_K"])),
        ("https://huggingface.co/a/b/blob/v2/config.json", json!(["a/b", "v2", null, null])),
        ("https://huggingface.co/a/b/resolve/main/q/m.gguf?download=true", json!(["a/b", "main", "q/m.gguf", null])),
    ] {
        assert_eq!(parts(name), Some(expected), "{name}");
    }
    for name in ["https://example.invalid/a/b", "a/b/../c.gguf", "hf.co/a/b/%2e%2e/c.gguf", "a/b:", "c:/models"] {
        assert_eq!(parts(name), None, "{name}");
    }
}
