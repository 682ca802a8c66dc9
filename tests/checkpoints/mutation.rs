//! Seeded damage to headers. Whatever opens must also pack or be refused; nothing may panic.
//!
//! `FTGEN_MUTATIONS=1000000` turns these tests into a fuzzer, and `FTGEN_SEED` picks other damage.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fastrand::Rng;
use ftgen_checkpoint::{MemoryTensor, Model, ModelOptions};
use ftgen_formats::RecordLayout;
use serde_json::{Value, json};

use crate::packed::{edit_header, pack};
use crate::support::{copy_of, fixture, open, position, read_tensors, try_open, try_pack};

const EDGES: [u64; 14] = [0, 1, 2, 3, 16, 31, 32, 64, 256, 65_536, 1 << 31, u32::MAX as u64, 1 << 63, u64::MAX];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

/// Damage must be caught sometimes and harmless sometimes, or the test is not reaching the parser's depths.
fn mutate(rounds: u64, mut damaged: impl FnMut(&mut Rng) -> ftgen_checkpoint::Result<Model>) {
    let (rounds, seed) = (setting("FTGEN_MUTATIONS").unwrap_or(rounds), setting("FTGEN_SEED").unwrap_or(0));
    let (mut rng, mut opened) = (Rng::with_seed(seed), 0);
    for _ in 0..rounds {
        let Ok(model) = damaged(&mut rng) else { continue };
        opened += 1;
        let layer = rng.choice(model.layers()).unwrap();
        let layout = RecordLayout::new(&layer.spec);
        if layout.bytes < 1 << 22
            && let Ok(record) = try_pack(&model, layer.number, layer.spec.experts - 1)
        {
            let (projection, matrix) = rng.choice(layout.matrices().collect::<Vec<_>>()).unwrap();
            assert_eq!(layout.unpack(&record, projection).unwrap().weights.len(), matrix.rows * matrix.columns);
        }
    }
    assert!(0 < opened && opened < rounds, "{opened} of {rounds} opened");
}

fn damage_bytes(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(1..=3) {
        let (at, edge) = (rng.usize(..bytes.len() - 8), rng.choice(EDGES).unwrap());
        match rng.u8(..5) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[at] = rng.u8(..48),
            2 => bytes[at..at + 4].copy_from_slice(&(edge as u32).to_le_bytes()),
            3 => bytes[at..at + 8].copy_from_slice(&edge.to_le_bytes()),
            _ => {
                let from = rng.usize(..bytes.len() - 8);
                bytes.copy_within(from..from + 8, at);
            }
        }
    }
}

/// Replaces a value with an edge, or with another of the document's values.
fn damage_json(rng: &mut Rng, document: &mut Value) {
    fn pick<'a>(rng: &mut Rng, value: &'a mut Value) -> &'a mut Value {
        let count = value.as_array().map(Vec::len).or(value.as_object().map(|object| object.len())).unwrap_or(0);
        if count == 0 || rng.u8(..12) == 0 {
            return value;
        }
        let index = rng.usize(..count);
        let child = match value {
            Value::Object(object) => object.values_mut().nth(index).unwrap(),
            _ => &mut value[index],
        };
        pick(rng, child)
    }
    let replacement = match rng.u8(..6) {
        0 | 1 => pick(rng, document).clone(),
        2 => rng
            .choice([json!(null), json!(-1), json!(i32::MIN), json!(0.5), json!(true), json!([]), json!("f32")])
            .unwrap(),
        _ => rng.choice(EDGES).unwrap().into(),
    };
    *pick(rng, document) = replacement;
}

/// Rewrites the file's first bytes, differently in each round.
fn mutate_front(path: &Path, model: &Path, length: usize, rounds: u64, damage: impl Fn(&mut Rng, &mut [u8])) {
    let (front, file) = (fs::read(path).unwrap()[..length].to_vec(), File::options().write(true).open(path).unwrap());
    mutate(rounds, |rng| {
        let mut front = front.clone();
        damage(rng, &mut front);
        file.write_all_at(&front, 0).unwrap();
        try_open(model)
    });
}

#[test]
fn gguf_headers() {
    for (case, last_name) in
        [("ggml_types/small", "1.ffn_down_exps.weight"), ("ggml_types/merged", "1.ffn_down_exps.input_scale")]
    {
        let copy = copy_of(case);
        let path = copy.path().join("model.gguf");
        mutate_front(&path, &path, position(&fs::read(&path).unwrap(), last_name) + 70, 1500, damage_bytes);
    }
}

#[test]
fn packed_headers() {
    for case in ["ggml_types/merged", "containers/gptq_v2"] {
        let (_folder, file) = pack(&fixture(case));
        mutate_front(&file, &file, 32 << 10, 500, |rng, front| {
            edit_header(front, |header| damage_json(rng, header));
            if rng.u8(..10) == 0 {
                damage_bytes(rng, &mut front[..64]);
            }
        });
    }
}

#[test]
fn safetensors_headers() {
    let copy = copy_of("containers/gpt_oss_nvfp4");
    let path = copy.path().join("model.safetensors");
    let length = u64::from_le_bytes(fs::read(&path).unwrap().as_chunks().0[0]);
    mutate_front(&path, copy.path(), 8 + length as usize, 1000, |rng, front| {
        if rng.bool() { damage_bytes(rng, front) } else { front[rng.usize(..front.len())] = rng.digit(10) as u8 }
    });
}

#[test]
fn configs() {
    for case in ["containers/gptq_act_order", "containers/stacked_fp8", "families/ernie4_5_moe", "families/llama4"] {
        let copy = copy_of(case);
        let path = copy.path().join("config.json");
        let original: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        mutate(100, |rng| {
            let mut config = original.clone();
            damage_json(rng, &mut config);
            fs::write(&path, config.to_string()).unwrap();
            try_open(if rng.bool() { &path } else { copy.path() })
        });
    }
}

/// A header can be valid while its tensors make no matrix. Each round reshapes, retypes or renames one tensor of a
/// one-expert layer.
#[test]
fn tensor_shapes_and_types() {
    const SUFFIXES: [&str; 8] = [
        "weight",
        "weight_packed",
        "weight_scale",
        "scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_scale_2",
        "bias",
    ];
    const KINDS: [(&str, usize); 9] = [
        ("U8", 8),
        ("I8", 8),
        ("I32", 32),
        ("F4", 4),
        ("F8_E4M3", 8),
        ("F8_E8M0", 8),
        ("F16", 16),
        ("F32", 32),
        ("I64", 64),
    ];
    let mut options = ModelOptions::default();
    options.activation = Some("silu".into());
    for (case, layers) in
        [("compressed_integers", 5), ("compressed_floats", 3), ("gpt_oss_nvfp4", 1), ("gpt_oss_mxfp4", 1)]
    {
        let folder = fixture(&format!("containers/{case}"));
        let (spec, mut tensors) = (open(&folder).layers()[0].spec.clone(), read_tensors(&folder));
        let count = tensors.len();
        tensors.retain(|name, _| !name.contains("experts.1."));
        let geometry = [spec.hidden, spec.intermediate, if tensors.len() == count { 2 } else { 1 }, 1];
        mutate(300, |rng| {
            let layer = format!("layers.{}.", rng.usize(..layers));
            let mut own: Vec<_> = tensors.iter().filter(|(name, _)| name.contains(&layer)).collect();
            let (name, victim) = own.swap_remove(rng.usize(..own.len()));
            let (mut name, mut shape) = (name.clone(), victim.shape.clone());
            let (mut kind, mut bits) = (victim.dtype.to_string(), victim.dtype.bitsize());
            let (axis, size) = (rng.usize(..=shape.len()), rng.choice([1, 2, 3, 6, 12, 96, 192, 384]).unwrap());
            match rng.u8(..6) {
                0 => (kind, bits) = rng.choice(KINDS).map(|(kind, bits)| (kind.into(), bits)).unwrap(),
                1 => name = format!("{}_proj.{}", name.split_once("_proj").unwrap().0, rng.choice(SUFFIXES).unwrap()),
                2 => shape.reverse(),
                3 if shape.len() < 3 => shape.insert(axis, size.min(2)),
                4 => shape.truncate(axis),
                _ => shape.iter_mut().skip(axis).take(1).for_each(|old| *old = size),
            }
            let bytes = vec![rng.u8(..2); shape.iter().product::<usize>() * bits / 8];
            let own = own
                .iter()
                .map(|(name, own)| MemoryTensor::new(name, &own.dtype.to_string(), &own.shape, own.bytes.clone()));
            Model::from_tensors(
                geometry,
                own.chain([MemoryTensor::new(&name, &kind, &shape, bytes)]).collect(),
                &options,
            )
        });
    }
}
