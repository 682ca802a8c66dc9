//! Fixtures, scratch copies of them, and the command.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use ftgen_checkpoint::{Model, ModelOptions};
use ftgen_formats::{MatrixSpec, RecordLayout};
use ftgen_runtime::store::Records;
use safetensors::SafeTensors;
use serde_json::Value;
use tempfile::TempDir;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

/// Written once for each version of the writer and of its libraries.
pub static FIXTURES: LazyLock<PathBuf> = LazyLock::new(|| {
    let (writer, mut hasher) = (Path::new(ROOT).join("tests/checkpoints/fixtures"), DefaultHasher::new());
    let sources = entries(&writer).into_iter().chain([Path::new(ROOT).join("tests/requirements.txt")]);
    sources.filter(|path| path.is_file()).for_each(|path| fs::read(path).unwrap().hash(&mut hasher));
    let folder = Path::new(SCRATCH).join(format!("checkpoints-{:016x}", hasher.finish()));
    if !folder.exists() {
        let (python, fresh) = (std::env::var("FTGEN_PYTHON").expect("scripts/test sets FTGEN_PYTHON"), scratch());
        let output = Command::new(python).arg("-B").arg(writer).arg(fresh.path()).env("HF_HUB_OFFLINE", "1").output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(fresh.keep(), &folder).unwrap();
    }
    folder
});

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn scratch() -> TempDir {
    TempDir::new_in(SCRATCH).unwrap()
}

/// The model's folder of a case such as `containers/awq`.
pub fn fixture(case: &str) -> PathBuf {
    FIXTURES.join(case).join("model")
}

/// A copy to damage.
pub fn copy_of(case: &str) -> TempDir {
    let copy = scratch();
    for file in entries(&fixture(case)) {
        fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
    }
    copy
}

pub fn try_open(path: &Path) -> ftgen_checkpoint::Result<Model> {
    Model::open(path.to_str().unwrap(), &ModelOptions::default())
}

#[track_caller]
pub fn open(path: &Path) -> Model {
    try_open(path).unwrap_or_else(|error| panic!("{error}"))
}

pub fn try_pack(model: &Model, layer: usize, expert: usize) -> ftgen_checkpoint::Result<Vec<u8>> {
    // Packing must not rely on what the record held.
    let mut record = vec![expert as u8 | 0xa0; RecordLayout::new(&model.layer(layer)?.spec).bytes];
    model.pack_expert(layer, expert, &mut record).map(|()| record)
}

pub fn records(model: &Model, layer: usize) -> Records {
    let spec = &model.layer(layer).unwrap().spec;
    Records::build(spec, 0..spec.experts, |expert, record| Ok(model.pack_expert(layer, expert, record)?)).unwrap()
}

#[track_caller]
pub fn assert_same_experts(left: &Model, right: &Model) {
    assert_eq!(left.layers(), right.layers());
    for layer in left.layers() {
        assert!(records(left, layer.number).bytes() == records(right, layer.number).bytes(), "layer {}", layer.number);
    }
}

/// A checkpoint, and what its writer says that it holds.
pub struct Case {
    pub name: String,
    pub model: Model,
    /// Each expert layer's format.
    pub formats: BTreeMap<usize, String>,
    truth: Vec<u8>,
}

impl Case {
    pub fn named(name: &str) -> Self {
        Self::opened_as(name, open(&fixture(name)))
    }

    pub fn opened_as(name: &str, model: Model) -> Self {
        let truth = fs::read(FIXTURES.join(name).join("expected.safetensors")).unwrap();
        let formats = SafeTensors::read_metadata(&truth).unwrap().1.metadata().clone().unwrap();
        let formats = formats.into_iter().map(|(layer, format)| (layer.parse().unwrap(), format)).collect();
        Self { name: name.into(), model, formats, truth }
    }

    pub fn all(group: &str) -> impl Iterator<Item = Self> {
        let name = move |path: PathBuf| format!("{group}/{}", path.file_name().unwrap().display());
        entries(&FIXTURES.join(group)).into_iter().map(move |path| Self::named(&name(path)))
    }

    #[track_caller]
    pub fn assert_formats(&self) {
        let found = self.model.layers().iter().map(|layer| (layer.number, layer.spec.format_name()));
        assert_eq!(found.collect::<BTreeMap<_, _>>(), self.formats, "{}", self.name);
    }

    pub fn truth<T, const BYTES: usize>(
        &self,
        layer: usize,
        what: &str,
        parse: fn([u8; BYTES]) -> T,
    ) -> Option<Vec<T>> {
        let tensors = SafeTensors::deserialize(&self.truth).unwrap();
        Some(tensors.tensor(&format!("{layer}.{what}")).ok()?.data().as_chunks().0.iter().copied().map(parse).collect())
    }

    pub fn floats(&self, layer: usize, what: &str) -> Option<Vec<f32>> {
        self.truth(layer, what, f32::from_le_bytes)
    }
}

/// Every matrix of a group of cases.
pub fn matrices(group: &str) -> Vec<MatrixSpec> {
    let layers = Case::all(group).flat_map(|case| case.model.layers().to_vec());
    layers.flat_map(|layer| layer.spec.matrices().map(|(_, matrix)| matrix.clone()).collect::<Vec<_>>()).collect()
}

pub fn edit_config(folder: &Path, edit: impl FnOnce(&mut Value)) {
    let mut config = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    edit(&mut config);
    fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config).unwrap()).unwrap();
}

pub fn edit_bytes(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

pub fn position(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).expect(text)
}

pub struct OwnedTensor {
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, OwnedTensor>;

pub fn read_tensors(folder: &Path) -> Tensors {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors
        .map(|(name, view)| {
            (name, OwnedTensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() })
        })
        .collect()
}

pub fn write_tensors(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, OwnedTensor { dtype, shape, bytes })| {
        (name, safetensors::tensor::TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut Tensors)) {
    let mut tensors = read_tensors(folder);
    edit(&mut tensors);
    write_tensors(&folder.join("model.safetensors"), &tensors);
}

/// The command, cut off from the hub and from the user's caches.
pub fn ftgen(subcommand: &str, model: impl AsRef<Path>) -> Command {
    let mut command = ftgen_testkit::ftgen!();
    command.arg(subcommand).arg(model.as_ref());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING")) {
        command.env_remove(name);
    }
    command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", Path::new(SCRATCH).join("no-hub"));
    command.env("FTGEN_CACHE", Path::new(SCRATCH).join("checkpoint-kernels"));
    command
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
pub fn report(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

/// The command must exit with 1, print no result, and say all these words.
#[track_caller]
pub fn assert_fails(command: &mut Command, words: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(1) && stdout.is_empty(), "{status}: {message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[track_caller]
pub fn assert_refused(model: impl AsRef<Path>, words: &[&str]) {
    assert_fails(&mut ftgen("inspect", model), words);
}
