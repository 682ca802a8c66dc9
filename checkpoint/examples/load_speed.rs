//! How fast experts are read and packed, in GB/s of records, beside a plain read of as many bytes.
//!
//! `cargo run --release -p ftgen-checkpoint --example load_speed [MODEL]`. Without a model, it writes a layer in each
//! container to a temporary folder. Files are read from the page cache, and records go to memory that is already mapped.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use ftgen_checkpoint::{Model, ModelOptions};
use ftgen_formats::{GgmlType, RecordLayout};
use rayon::prelude::*;
use serde_json::{Value, json};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const HIDDEN: usize = 2048;
const INTERMEDIATE: usize = 768;
const EXPERTS: usize = 64;
const PROJECTIONS: [(&str, usize, usize); 3] =
    [("gate", INTERMEDIATE, HIDDEN), ("up", INTERMEDIATE, HIDDEN), ("down", HIDDEN, INTERMEDIATE)];

/// A matrix's tensors, given its rows and columns: suffix, type, bytes per element, shape.
type Tensors = fn(usize, usize) -> Vec<(&'static str, &'static str, usize, Vec<usize>)>;

fn containers() -> Vec<(&'static str, Value, Tensors)> {
    let gptq: Tensors = |n, k| {
        let (scales, zeros) = (("scales", "F16", 2, vec![k / 128, n]), ("qzeros", "I32", 4, vec![k / 128, n / 8]));
        vec![("qweight", "I32", 4, vec![k / 8, n]), scales, zeros, ("g_idx", "I32", 4, vec![k])]
    };
    vec![
        ("bf16", Value::Null, |n, k| vec![("weight", "BF16", 2, vec![n, k])]),
        ("fp8_block", Value::Null, |n, k| {
            vec![("weight", "F8_E4M3", 1, vec![n, k]), ("weight_scale_inv", "F32", 4, vec![n / 128, k / 128])]
        }),
        ("nvfp4", Value::Null, |n, k| {
            let scales = [("weight_scale", "F8_E4M3", 1, vec![n, k / 16]), ("weight_scale_2", "F32", 4, vec![])];
            [&[("weight", "U8", 1, vec![n, k / 2])], &scales[..]].concat()
        }),
        ("mxfp4", Value::Null, |n, k| vec![("weight", "U8", 1, vec![n, k / 2]), ("scale", "U8", 1, vec![n, k / 32])]),
        ("int4", Value::Null, |n, k| {
            vec![("weight_packed", "I32", 4, vec![n, k / 8]), ("weight_scale", "BF16", 2, vec![n, k / 32])]
        }),
        ("gptq", json!({"quant_method": "gptq"}), gptq),
        ("gptq act-order", json!({"quant_method": "gptq", "desc_act": true}), gptq),
        ("awq", json!({"quant_method": "awq"}), |n, k| {
            let (scales, zeros) = (("scales", "F16", 2, vec![k / 128, n]), ("qzeros", "I32", 4, vec![k / 128, n / 8]));
            vec![("qweight", "I32", 4, vec![k, n / 8]), scales, zeros]
        }),
    ]
}

/// Bytes that are finite in every type. Packing takes as long whatever their values.
fn filler(count: usize) -> impl Iterator<Item = u8> {
    std::iter::repeat_n(0x31, count)
}

fn write_safetensors(folder: &Path, quantization: Value, tensors: Tensors) -> Result {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (expert, (name, rows, columns)) in (0..EXPERTS).flat_map(|expert| PROJECTIONS.map(|matrix| (expert, matrix))) {
        for (suffix, dtype, bytes, shape) in tensors(rows, columns) {
            let start = data.len();
            match suffix {
                "g_idx" => data.extend((0..columns as u32).flat_map(|column| (column / 128).to_le_bytes())),
                _ => data.extend(filler(bytes * shape.iter().product::<usize>())),
            }
            header[format!("layers.0.experts.{expert}.{name}_proj.{suffix}")] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
    }
    let config = json!({"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts_per_tok": 1, "num_experts": EXPERTS,
        "hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE, "quantization_config": quantization});
    fs::write(folder.join("config.json"), config.to_string())?;
    let header = header.to_string().into_bytes();
    Ok(fs::write(folder.join("model.safetensors"), [&header.len().to_le_bytes(), &header[..], &data].concat())?)
}

fn write_gguf(path: &Path, kind: &GgmlType) -> Result {
    let text = |text: &str| [&text.len().to_le_bytes(), text.as_bytes()].concat();
    let mut file = [&b"GGUF\x03\0\0\0"[..], &3u64.to_le_bytes(), &4u64.to_le_bytes()].concat();
    file.extend([text("general.architecture"), vec![8, 0, 0, 0], text("llama")].concat());
    for (key, value) in [("block_count", 1), ("embedding_length", HIDDEN), ("expert_used_count", 1)] {
        file.extend([&text(&format!("llama.{key}"))[..], &[10, 0, 0, 0], &value.to_le_bytes()].concat());
    }
    let bytes = EXPERTS * HIDDEN * INTERMEDIATE / kind.columns * kind.bytes;
    for (index, (name, rows, columns)) in PROJECTIONS.into_iter().enumerate() {
        let shape = [columns, rows, EXPERTS].map(usize::to_le_bytes);
        file.extend(
            [&text(&format!("blk.0.ffn_{name}_exps.weight"))[..], &[3, 0, 0, 0], shape.as_flattened()].concat(),
        );
        file.extend([&kind.id.to_le_bytes()[..], &(index * bytes).to_le_bytes()].concat());
    }
    file.resize(file.len().next_multiple_of(32), 0);
    file.extend(filler(3 * bytes));
    Ok(fs::write(path, file)?)
}

/// The best of three passes of `fill` over the records, in GB/s.
fn speed(records: usize, bytes: usize, fill: impl Fn(usize, &mut [u8]) -> Result + Sync) -> Result<f64> {
    let (mut memory, mut best) = (vec![1; records * bytes], 0f64);
    for _ in 0..3 {
        let start = Instant::now();
        memory.par_chunks_mut(bytes).enumerate().try_for_each(|(index, record)| fill(index, record))?;
        best = best.max(memory.len() as f64 / start.elapsed().as_secs_f64() / 1e9);
    }
    Ok(best)
}

fn measure(label: &str, path: &Path) -> Result {
    let model = Model::open(&path.to_string_lossy(), &ModelOptions::default())?;
    let layer = &model.layers()[0];
    let pack = |expert, record: &mut [u8]| Ok(model.pack_expert(layer.number, expert, record)?);
    println!("{label:<16}{:6.2} GB/s", speed(layer.spec.experts, RecordLayout::new(&layer.spec).bytes, pack)?);
    Ok(())
}

fn main() -> Result {
    println!("{} threads", rayon::current_num_threads());
    if let Some(model) = std::env::args().nth(1) {
        return measure("first layer", model.as_ref());
    }
    let folder = tempfile::tempdir()?;
    let (plain, bytes) = (folder.path().join("plain"), 2 * HIDDEN * INTERMEDIATE);
    fs::write(&plain, filler(EXPERTS * bytes).collect::<Vec<_>>())?;
    let file = File::open(plain)?;
    let read = |index, record: &mut [u8]| Ok(file.read_exact_at(record, (index * bytes) as u64)?);
    println!("{:<16}{:6.2} GB/s", "plain read", speed(EXPERTS, bytes, read)?);
    for (label, quantization, tensors) in containers() {
        write_safetensors(folder.path(), quantization, tensors)?;
        measure(label, folder.path())?;
    }
    for kind in GgmlType::ALL {
        let path = folder.path().join("model.gguf");
        write_gguf(&path, kind)?;
        measure(&format!("gguf {}", kind.format), &path)?;
    }
    Ok(())
}
