//! The packed file.

use std::fs;
use std::path::{Path, PathBuf};

use ftgen_formats::RecordLayout;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::support::{
    assert_fails, assert_refused, assert_same_experts, copy_of, edit_bytes, entries, fixture, ftgen, open, records,
    report, scratch, try_pack,
};

const PREAMBLE_BYTES: usize = 48;
/// Where the first layer starts, under a header of ordinary size.
pub const FIRST_LAYER: usize = 64 << 10;

pub fn pack(model: &Path) -> (TempDir, PathBuf) {
    let folder = scratch();
    let file = folder.path().join("les experts.bin");
    let summary = report(ftgen("pack", model).arg("-o").arg(&file));
    assert_eq!(summary["bytes"], file.metadata().unwrap().len());
    (folder, file)
}

/// Changes a file's header and keeps its checksum right.
pub fn edit_header(file: &mut [u8], edit: impl FnOnce(&mut Value)) {
    let length = u32::from_le_bytes(file.as_chunks().0[3]) as usize;
    let mut header = serde_json::from_slice(&file[PREAMBLE_BYTES..][..length]).unwrap();
    edit(&mut header);
    let text = header.to_string().into_bytes();
    let front = [&(text.len() as u32).to_le_bytes()[..], &Sha256::digest(&text), &text].concat();
    file[12..][..front.len()].copy_from_slice(&front);
}

#[test]
fn a_packed_file_keeps_every_layer_s_formats_and_records() {
    for case in [
        "containers/compressed_integers",
        "containers/modelopt",
        "ggml_types/merged",
        "families/llama4",
        "families/step35.gguf",
    ] {
        let ((_folder, file), original) = (pack(&fixture(case)), open(&fixture(case)));
        let packed = open(&file);
        assert_same_experts(&packed, &original);
        assert_eq!(report(&mut ftgen("inspect", &file)), report(&mut ftgen("inspect", fixture(case))));
        for layer in packed.layers() {
            assert!(original.mapped(layer.number).unwrap().is_none());
            let mapped = packed.mapped(layer.number).unwrap().unwrap();
            assert!(
                mapped.as_ptr().addr().is_multiple_of(4096) && *mapped == *records(&original, layer.number).bytes()
            );
        }
        let (_other_folder, repacked) = pack(&file);
        assert!(fs::read(repacked).unwrap() == fs::read(file).unwrap());
    }
}

/// A stored file must mean the same for as long as its version does. If this fails, the version must rise.
#[test]
fn version_1_keeps_its_layout() {
    let mut layouts = Sha256::new();
    for name in ftgen_formats::Format::names().take(40) {
        let layout = RecordLayout::new(&ftgen_formats::LayerSpec::uniform(name, [288, 32, 1, 1]).unwrap());
        // Bytes that make no NaN, whose bits are not portable.
        let record: Vec<_> = (0..layout.bytes).map(|index| (index * index / 7 % 251) as u8 & 0xbf).collect();
        for (projection, _) in layout.matrices() {
            layout
                .unpack(&record, projection)
                .unwrap()
                .weights
                .iter()
                .for_each(|weight| layouts.update(weight.to_le_bytes()));
        }
    }
    // It has no routers.
    let (folder, specs) = (scratch(), vec![ftgen_formats::LayerSpec::uniform("q8_0", [32, 32, 1, 1]).unwrap()]);
    let file = folder.path().join("packed");
    ftgen_checkpoint::Model::synthetic(specs, 0).unwrap().write_packed(&file, &|_| {}).unwrap();
    assert_eq!(fs::read(file).unwrap()[..12], *b"FTGENPAK\x01\0\0\0");
    assert_eq!(u64::from_le_bytes(layouts.finalize().as_chunks().0[0]), 12016370034000741466);
}

#[test]
fn damage_is_named() {
    let refused = |edit: fn(&mut Vec<u8>), words| {
        let (_folder, file) = pack(&fixture("ggml_types/small"));
        edit_bytes(&file, edit);
        assert_refused(&file, &[words]);
    };
    refused(|bytes| bytes[8] = 1, "version 1");
    refused(|bytes| bytes[8] = 3, "version 3");
    refused(|bytes| bytes[PREAMBLE_BYTES + 20] ^= 1, "header is damaged");
    refused(|bytes| bytes[12..16].fill(0xff), "the limit is");
    refused(|bytes| _ = bytes.pop(), "truncated");
    refused(|bytes| bytes.push(0), "its header describes");
    refused(
        |bytes| edit_header(bytes, |header| header["layers"][0]["spec"]["up"]["format"]["name"] = "a\"; b".into()),
        "no format name",
    );
}

/// Kernels index with these.
#[test]
fn a_damaged_column_order_is_never_served() {
    let (_folder, file) = pack(&fixture("containers/gptq_act_order"));
    let order = RecordLayout::new(&open(&file).layers()[0].spec).up.order_offset.unwrap();
    edit_bytes(&file, |bytes| bytes[FIRST_LAYER + order..][..2].fill(0xff));
    let model = open(&file);
    assert!(model.mapped(0).unwrap_err().to_string().contains("column order is damaged"));
    assert!(try_pack(&model, 0, 0).is_err());
}

#[test]
fn packing_replaces_nothing_that_it_should_not() {
    let copy = copy_of("ggml_types/small");
    let model = copy.path().join("model.gguf");
    let pack_to = |output: &Path, words| assert_fails(ftgen("pack", &model).arg("-o").arg(output), &[words]);
    pack_to(&model, "a file of the model itself");
    pack_to(copy.path(), "not a regular file");
    pack_to(&copy.path().join("absent/packed"), "absent/packed");
    assert_same_experts(&open(copy.path()), &open(&fixture("ggml_types/small")));
}

#[test]
fn a_killed_command_leaves_nothing() {
    let folder = scratch();
    let mut child = ftgen("pack", "deepseek-v3").arg("-o").arg(folder.path().join("packed")).spawn().unwrap();
    let (descriptors, place) =
        (PathBuf::from(format!("/proc/{}/fd", child.id())), folder.path().canonicalize().unwrap());
    let is_writing =
        || entries(&descriptors).iter().any(|open| open.read_link().is_ok_and(|file| file.starts_with(&place)));
    while !is_writing() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(entries(folder.path()).is_empty());
}
