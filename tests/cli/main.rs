//! The `ftgen` command, as scripts use it.

mod bundles;
mod commands;
mod run;

use std::path::PathBuf;
use std::process::{Command, Output};

use ftgen_runtime::reference::Sample;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

const HIDDEN: usize = 256;
const CONFIG: &str = r#"{"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 64, "num_experts": 6,
    "num_experts_per_tok": 2, "num_hidden_layers": 3, "mlp_only_layers": [0], "hidden_act": "silu"}"#;
/// A model without weights, whose layers 1 and 2 have experts.
const MODEL: &str = "config.json --format q4_k";

/// A folder to work in, which holds the model.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::Builder::new().prefix("ftgen é ").tempdir().unwrap());
        std::fs::write(scratch.path("config.json"), CONFIG).unwrap();
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = ftgen_testkit::ftgen!();
        command.args(line.split(' ')).current_dir(&self.0).env("HF_HUB_OFFLINE", "1");
        command.env("FTGEN_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/cli-cache"));
        command
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> String {
        succeeded(self.command(line).output().unwrap())
    }

    #[track_caller]
    fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.succeed(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn refuse(&self, line: &str, cause: &str) {
        refused(self.command(line).output().unwrap(), cause);
    }

    fn layer(&self) -> std::sync::Arc<ftgen_runtime::store::Records> {
        let mut given = ftgen::ModelOptions::default();
        given.format = Some("q4_k".into());
        let model = ftgen::Model::open_with(self.path("config.json"), &given).unwrap();
        ftgen_runtime::load::records(&model, &ftgen::Options::default(), &|_| {}).unwrap().remove(1)
    }

    fn write_tensors(&self, name: &str, tensors: &[Tensor]) {
        let views = tensors.iter().map(|t| (t.name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
        std::fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    fn read_output(&self, name: &str) -> Vec<f32> {
        let file = self.read(name);
        let y = safetensors::SafeTensors::deserialize(&file).unwrap().tensor("y").unwrap();
        assert_eq!((y.dtype(), y.shape()[1]), (Dtype::F32, HIDDEN));
        bytemuck::pod_collect_to_vec(y.data())
    }
}

#[derive(Clone)]
struct Tensor {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Tensor {
    fn new<T: bytemuck::Pod>(name: &'static str, dtype: Dtype, columns: usize, values: &[T]) -> Self {
        Self { name, dtype, shape: vec![values.len() / columns, columns], bytes: bytemuck::cast_slice(values).to_vec() }
    }
}

fn tensors(sample: &Sample) -> [Tensor; 3] {
    [
        Tensor::new("x", Dtype::F32, HIDDEN, &sample.x),
        Tensor::new("ids", Dtype::I32, 2, &sample.ids),
        Tensor::new("weights", Dtype::F32, 2, &sample.weights),
    ]
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn refused(output: Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}
