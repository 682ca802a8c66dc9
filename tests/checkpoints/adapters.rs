//! LoRA adapters are merged as PEFT merges them, or refused.

use std::fs;
use std::path::{Path, PathBuf};

use ftgen_checkpoint::{Model, ModelOptions};
use ftgen_runtime::reference::{self, Accuracy};
use serde_json::{Value, json};

use crate::families::batch;
use crate::support::{Case, assert_fails, assert_refused, copy_of, entries, fixture, ftgen, records, scratch, succeed};

fn adapter_of(case: &str) -> PathBuf {
    fixture(case).with_file_name("adapter")
}

fn copy_adapter(case: &str, to: &Path) {
    entries(&adapter_of(case)).iter().for_each(|file| _ = fs::copy(file, to.join(file.file_name().unwrap())).unwrap());
}

fn worst_error(case: &Case) -> f64 {
    let error = |layer: &ftgen_checkpoint::Layer| {
        let (sample, y) = batch(case, layer.number);
        let ours = reference::forward(&records(&case.model, layer.number), &sample.step()).unwrap();
        Accuracy::of(&y, &ours, layer.spec.hidden).worst()
    };
    case.model.layers().iter().map(error).fold(0.0, f64::max)
}

#[test]
fn merged_experts_give_peft_s_output() {
    for plain in Case::all("adapters") {
        let mut options = ModelOptions::default();
        options.adapter = Some(adapter_of(&plain.name));
        let model = Model::open(fixture(&plain.name).to_str().unwrap(), &options);
        let merged = Case::opened_as(&plain.name, model.unwrap_or_else(|error| panic!("{error}")));
        let errors = (worst_error(&merged), worst_error(&plain));
        assert!(errors.0 < 1e-5 && errors.1 > 0.1, "{}: {errors:?}", plain.name);
    }
}

#[test]
fn an_adapter_in_the_model_s_folder_is_never_dropped_silently() {
    let copy = copy_of("adapters/qwen3_moe");
    copy_adapter("adapters/qwen3_moe", copy.path());
    assert_refused(copy.path(), &["has an adapter", "--adapter"]);
    assert!(succeed(ftgen("inspect", copy.path()).arg("--adapter").arg(copy.path())).contains("lora_A"));
    assert!(!succeed(ftgen("inspect", copy.path()).args(["--adapter", "none"])).contains("lora_A"));
}

#[test]
fn what_cannot_be_merged_is_refused_with_the_remedy() {
    let (case, folder) = ("adapters/qwen3_moe", scratch());
    let refused = |model: &Path, flags: &[&str], words: &[&str]| {
        assert_fails(ftgen("inspect", model).arg("--adapter").arg(folder.path()).args(flags), words);
    };
    copy_adapter(case, folder.path());
    refused(&fixture(case).join("config.json"), &["--format", "q8_0"], &["quantized (q8_0)", "merge_and_unload"]);
    refused(&fixture("families/granitemoe"), &[], &["fit none of this model's matrices"]);
    let path = folder.path().join("adapter_config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["use_dora"] = json!(true);
    fs::write(path, config.to_string()).unwrap();
    refused(&fixture(case), &[], &["use_dora", "merge_and_unload"]);
}
