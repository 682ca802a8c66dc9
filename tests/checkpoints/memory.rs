//! Large models, as sparse files: what loading takes, what is shared, and offsets past 32 bits.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use ftgen::{Backend, HostStep, Options};
use ftgen_formats::{Projection, RecordLayout};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::packed::{FIRST_LAYER, edit_header, pack};
use crate::support::{OwnedTensor, assert_fails, edit_bytes, ftgen, open, scratch, try_pack, write_tensors};

/// One layer of bf16 experts, all zero but the last weight of the last one, which is 1.5.
fn sparse_model([hidden, intermediate, experts]: [usize; 3]) -> TempDir {
    let (folder, matrix) = (scratch(), experts * hidden * intermediate * 2);
    let config = json!({"model_type": "qwen3_5_moe", "num_hidden_layers": 1, "num_experts_per_tok": 1,
        "hidden_size": hidden, "moe_intermediate_size": intermediate, "num_experts": experts});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let tensor =
        |shape: [usize; 3], offsets: [usize; 2]| json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
    let header = json!({
        "model.layers.0.mlp.experts.gate_up_proj": tensor([experts, 2 * intermediate, hidden], [0, 2 * matrix]),
        "model.layers.0.mlp.experts.down_proj": tensor([experts, hidden, intermediate], [2 * matrix, 3 * matrix]),
    });
    let (header, file) = (header.to_string(), File::create(folder.path().join("model.safetensors")).unwrap());
    file.write_all_at(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(), 0).unwrap();
    file.write_all_at(&half::bf16::from_f32(1.5).to_le_bytes(), (8 + header.len() + 3 * matrix - 2) as u64).unwrap();
    folder
}

/// Runs layer 0 on one token.
fn run(model: &Path, hidden: usize) -> Command {
    let tensor = |dtype, columns: usize| OwnedTensor { dtype, shape: vec![1, columns], bytes: vec![0; 4 * columns] };
    let input = [("x", tensor(Dtype::F32, hidden)), ("ids", tensor(Dtype::I32, 1)), ("weights", tensor(Dtype::F32, 1))];
    write_tensors(&model.join(".input"), &input.map(|(name, tensor)| (name.to_owned(), tensor)).into());
    let mut command = ftgen("run", ".");
    command.current_dir(model).args("--backend cpu --layer 0 --input .input --output .output".split(' '));
    command
}

/// The most memory that a successful command had resident.
#[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
fn peak_bytes(command: &mut Command) -> usize {
    let child = command.stdout(Stdio::null()).spawn().unwrap();
    // SAFETY: `rusage` is plain integers, and the child is ours and not yet reaped.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed());
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0);
    usage.ru_maxrss as usize * 1024
}

#[test]
fn loading_peaks_within_a_tenth_of_the_experts_bytes() {
    let (hidden, intermediate, experts) = (1024, 256, 1024);
    let model = sparse_model([hidden, intermediate, experts]);
    let load = || peak_bytes(run(model.path(), hidden).env("RAYON_NUM_THREADS", "4"));
    // The first run may also hold LLVM.
    let ratio = load().min(load()) as f64 / (experts * 3 * hidden * intermediate * 2) as f64;
    assert!((1.0..=1.1).contains(&ratio), "{ratio}");
}

#[test]
fn what_cannot_fit_is_refused_before_reading() {
    let model = sparse_model([8192, 16384, 4096]);
    assert_fails(&mut run(model.path(), 8192), &["3.0 TiB", "ftgen pack"]);
}

#[test]
fn the_last_expert_of_a_tensor_past_4_gib_is_read() {
    let folder = sparse_model([1024, 1024, 4096]);
    let model = open(folder.path());
    let layout = RecordLayout::new(&model.layers()[0].spec);
    let sum = |expert| {
        layout.unpack(&try_pack(&model, 0, expert).unwrap(), Projection::Down).unwrap().weights.iter().sum::<f32>()
    };
    assert_eq!([sum(4095), sum(2047)], [1.5, 0.0]);
}

/// The lines that describe this process's mappings of a file.
fn mappings_of(file: &Path) -> Vec<String> {
    let (maps, name) = (fs::read_to_string("/proc/self/maps").unwrap(), file.canonicalize().unwrap());
    maps.lines().filter(|line| line.ends_with(name.to_str().unwrap())).map(Into::into).collect()
}

#[test]
fn a_packed_file_is_mapped_or_if_larger_than_memory_read_on_demand() {
    const LAYERS: usize = 100;
    const EXPERTS: usize = 4096;
    let config = sparse_model([1024, 1024, 1]);
    let (_folder, small) = pack(&config.path().join("config.json"));
    let record = fs::read(&small).unwrap().split_off(FIRST_LAYER);
    let huge = small.with_extension("huge");
    fs::copy(&small, &huge).unwrap();
    edit_bytes(&huge, |bytes| {
        edit_header(bytes, |header| {
            header["layers"][0]["spec"]["experts"] = EXPERTS.into();
            let layer = |number| json!({"number": number, "spec": header["layers"][0]["spec"]});
            header["layers"] = (0..LAYERS).map(layer).collect();
            header["checksums"] = json!(null);
        });
    });
    // 2.6 TB, of which only the last expert is stored.
    let last = FIRST_LAYER + (LAYERS * EXPERTS - 1) * record.len();
    File::options().write(true).open(&huge).unwrap().write_all_at(&record, last as u64).unwrap();

    let mut options = Options::default();
    (options.backend, options.threads) = (Backend::Cpu, Some(1));
    let x: Vec<_> = (0..1024).map(|index| (index as f32).sin()).collect();
    let forward = |file: &Path, layer, expert| {
        let (mut experts, mut y) =
            (ftgen::load(&ftgen::Model::open(file).unwrap(), &options).unwrap(), vec![0.0; 1024]);
        experts.forward(layer, &HostStep { x: &x, ids: &[expert], weights: &[1.0] }, &mut y).unwrap();
        let mappings = mappings_of(file);
        assert!(!mappings.is_empty() && mappings.iter().all(|line| line.contains(" r--s ")), "{mappings:?}");
        assert_eq!(experts.report().unwrap().disk.map(|disk| disk.reads), (file == huge).then_some(1));
        y
    };
    let expected = forward(&small, 0, 0);
    assert!(expected.iter().any(|&value| value != 0.0));
    assert_eq!(forward(&huge, LAYERS - 1, EXPERTS as i32 - 1), expected);
}
