//! No output replaces an input, a pipe or a link, and no input is read while it changes.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use safetensors::Dtype;

use crate::packed::pack;
use crate::support::{
    OwnedTensor, assert_fails, copy_of, entries, fixture, ftgen, open, scratch, succeed, try_pack, write_tensors,
};

const CASE: &str = "families/qwen3_moe";

/// `run` and `pack`, writing to `output`.
fn writers(model: &Path, batch: &Path, output: &Path) -> [Command; 2] {
    let zeros = |dtype, columns| OwnedTensor { dtype, shape: vec![1, columns], bytes: vec![0; 4 * columns] };
    let tensors = [("x", zeros(Dtype::F32, 96)), ("ids", zeros(Dtype::I32, 1)), ("weights", zeros(Dtype::F32, 1))];
    write_tensors(batch, &tensors.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect());
    let (mut run, mut pack) = (ftgen("run", model), ftgen("pack", model));
    run.args(["--layer", "0", "--backend", "cpu", "--input"]).arg(batch).arg("--output").arg(output);
    pack.arg("-o").arg(output);
    [run, pack]
}

#[test]
fn no_file_of_the_model_is_replaced_under_any_name() {
    let (model, other) = (copy_of(CASE), scratch());
    fs::write(model.path().join("tokenizer.json"), "{}").unwrap();
    let (batch, config) = (other.path().join("batch"), model.path().join("config.json"));
    symlink(&config, other.path().join("link")).unwrap();
    fs::hard_link(&config, other.path().join("twin")).unwrap();
    for file in [entries(model.path()), entries(other.path())].concat() {
        let before = fs::read(&file).unwrap();
        for mut command in writers(model.path(), &batch, &file) {
            assert_fails(&mut command, &["a file of the model itself"]);
        }
        assert!(fs::read(&file).unwrap() == before);
    }
    assert_fails(&mut writers(model.path(), &batch, &batch)[0], &["also an input"]);
}

#[test]
fn pipes_are_written_to_and_links_and_modes_stay() {
    let folder = scratch();
    let [batch, file, link, pipe] = ["batch", "file", "link", "pipe"].map(|name| folder.path().join(name));
    succeed(Command::new("mkfifo").arg(&pipe));
    symlink("file", &link).unwrap();
    let model = fixture(CASE);
    for (mut linked, mut piped) in writers(&model, &batch, &link).into_iter().zip(writers(&model, &batch, &pipe)) {
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        succeed(&mut linked);
        assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            move || fs::read(pipe).unwrap()
        });
        succeed(&mut piped);
        assert!(reader.join().unwrap() == fs::read(&file).unwrap() && pipe.metadata().unwrap().file_type().is_fifo());
    }
}

#[test]
fn a_full_output_is_an_error_and_no_panic() {
    for words in [["inspect", "olmoe-1b-7b"], ["completions", "bash"]] {
        assert_fails(
            ftgen(words[0], words[1]).stdout(File::create("/dev/full").unwrap()),
            &["cannot write the output"],
        );
    }
}

#[test]
fn a_source_that_changes_while_it_is_read_is_an_error() {
    let copy = copy_of("ggml_types/small");
    let file = File::options().write(true).open(copy.path().join("model.gguf")).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let model = open(copy.path());
    try_pack(&model, 1, 0).unwrap();
    file.write_all_at(&[1], 3000).unwrap();
    assert!(try_pack(&model, 1, 1).unwrap_err().to_string().contains("changed while it was being read"));
}

#[test]
fn verify_finds_damaged_packed_weights_and_files_without_checksums_still_open() {
    let (_folder, file) = pack(&fixture(CASE));
    let verify = || {
        let mut command = ftgen("verify", &file);
        command.args(["--isa", "portable", "--precision", "fast", "--backend", "cpu"]);
        command
    };
    assert!(!succeed(&mut verify()).contains("checksums"));
    let intact = fs::read(&file).unwrap();
    File::options().write(true).open(&file).unwrap().write_all_at(&[0; 64], intact.len() as u64 - 4096).unwrap();
    assert_fails(&mut verify(), &["expert 3 of layer 3", "checksum"]);

    let mut first_kind = intact;
    first_kind[8] = 1;
    crate::packed::edit_header(&mut first_kind, |header| {
        header
            .as_object_mut()
            .unwrap()
            .retain(|name, _| ["architecture", "synthetic", "layers"].contains(&name.as_str()));
    });
    fs::write(&file, first_kind).unwrap();
    assert!(succeed(&mut verify()).contains("skipped checksums"));
}
