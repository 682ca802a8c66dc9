//! `ftgen build`, its bundles, and the kernel cache.

use std::collections::BTreeMap;
use std::process::Stdio;

use ftgen_runtime::reference::Sample;

use crate::{MODEL, Scratch, refused, succeeded, tensors};

const SMALL: &str = "--gpu none --cpu portable --precision fast";

fn files(scratch: &Scratch, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let entries = scratch.path(folder).read_dir().unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())).collect()
}

fn with_bundle() -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.succeed(&format!("build {MODEL} -o b {SMALL}"));
    scratch.write_tensors("in", &tensors(&Sample::new(&scratch.layer().spec, 2, 1)));
    (scratch, format!("run {MODEL} --layer 1 --input in --output out --bundle b"))
}

#[test]
fn two_builds_give_the_same_bytes_and_need_no_gpu_compiler() {
    let scratch = Scratch::new();
    for name in ["a", "b"] {
        let mut build = scratch.command(&format!("build {MODEL} -o {name} --gpu cuda --cpu portable --precision fast"));
        build.env("FTGEN_CACHE", scratch.path(&format!("cache-{name}"))).env("FTGEN_NVRTC", "absent");
        assert!(succeeded(build.output().unwrap()).contains("cpu portable"));
    }
    let bundle = files(&scratch, "a");
    assert!(bundle == files(&scratch, "b"));
    let count = |ending| bundle.keys().filter(|name| name.ends_with(ending)).count();
    assert_eq!(["manifest.json", ".ll", ".o", "_cuda.cu", ".hip", ".cubin"].map(count), [1, 1, 1, 3, 3, 0]);

    let mut for_a_card = scratch.command(&format!("build {MODEL} -o c --gpu 8.6"));
    refused(for_a_card.env("FTGEN_NVRTC", "absent").output().unwrap(), "cannot compile for sm_86");
}

#[test]
fn a_bundle_runs_without_llvm_whose_absence_is_explained() {
    let (scratch, run) = with_bundle();
    // Kernels that other tests have left in the cache would need no LLVM either.
    let without_llvm = |line: &str| {
        scratch.command(line).env("FTGEN_LLVM", "absent").env("FTGEN_CACHE", scratch.path("empty")).output().unwrap()
    };
    succeeded(without_llvm(&run));
    refused(without_llvm(&format!("build {MODEL} -o c")), "rustup toolchain install");
    assert!(!scratch.path("c").exists());
}

#[test]
fn a_wrong_bundle_is_refused_by_name() {
    let (scratch, run) = with_bundle();
    scratch.refuse(&run.replace("q4_k", "nvfp4"), "for another model");
    scratch.refuse(&run.replace("--bundle b", "--bundle ."), "is no bundle");
    let foreign = if cfg!(target_arch = "x86_64") { "neon" } else { "avx2" };
    scratch.succeed(&format!("build {MODEL} -o foreign --gpu none --precision fast --cpu {foreign}"));
    scratch.refuse(&run.replace("--bundle b", "--bundle foreign"), "for another processor");

    for (name, original) in files(&scratch, "b") {
        let edit = |bytes: &[u8], cause| {
            std::fs::write(scratch.path("b").join(&name), bytes).unwrap();
            scratch.refuse(&run, cause);
        };
        edit(&original[..original.len() / 2], "is damaged");
        if let Ok(text) = str::from_utf8(&original)
            && name == "manifest.json"
        {
            edit(text.replace("\"version\": 1", "\"version\": 2").as_bytes(), "from a newer ftgen");
            edit(text.replace("\"top_k\": 2", "\"top_k\": 3").as_bytes(), "is damaged");
        }
        std::fs::write(scratch.path("b").join(&name), original).unwrap();
    }
    assert!(!scratch.path("out").exists());
    scratch.succeed(&run);
}

#[test]
fn a_new_bundle_replaces_the_old_one_and_nothing_else() {
    let (scratch, _) = with_bundle();
    std::fs::write(scratch.path("b/notes.txt"), "mine").unwrap();
    let said = scratch.succeed(&format!("build config.json --format nvfp4 -o b {SMALL}"));
    assert!(said.contains("Removed") && said.contains("q4_k"), "{said}");
    let names: Vec<_> = files(&scratch, "b").into_keys().collect();
    assert!(names.len() == 4 && names[3] == "notes.txt" && !names.concat().contains("q4_k"), "{names:?}");

    std::fs::write(scratch.path("manifest.json"), r#"{"name": "an app"}"#).unwrap();
    scratch.refuse(&format!("build {MODEL} -o . {SMALL}"), "is not ftgen's");
}

#[test]
fn a_rebuild_that_fails_or_is_killed_leaves_a_whole_bundle() {
    let (scratch, run) = with_bundle();
    let (old, rebuild) = (files(&scratch, "b"), format!("build {MODEL} -o b --gpu none --cpu portable"));
    scratch.succeed(&rebuild.replace("-o b", "-o other"));
    let new =
        files(&scratch, "other").into_keys().find(|name| name.ends_with(".o") && !old.contains_key(name)).unwrap();
    let mine = scratch.path("b").join(new);
    std::fs::write(&mine, "mine").unwrap();
    scratch.refuse(&rebuild, "is not ftgen's");
    std::fs::remove_file(mine).unwrap();
    assert!(files(&scratch, "b") == old);

    let mut build = scratch.command(&rebuild).stdout(Stdio::null()).spawn().unwrap();
    while scratch.path("b").read_dir().unwrap().count() == old.len() && build.try_wait().unwrap().is_none() {}
    build.kill().and_then(|()| build.wait()).unwrap();
    scratch.succeed(&run);
    scratch.succeed(&rebuild);
    assert!(files(&scratch, "b") == files(&scratch, "other"));
}

#[test]
fn a_small_clamped_model_builds() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("config.json"), crate::CONFIG.replace(": 64", ": 128")).unwrap();
    scratch.succeed(&format!("build config.json --format mxfp4 --activation gpt_oss -o b {SMALL}"));
}

#[test]
fn racing_killed_and_damaged_builds_leave_the_cache_usable() {
    let scratch = Scratch::new();
    let start = || {
        let mut build = scratch.command(&format!("build {MODEL} -o b {SMALL}"));
        build.env("FTGEN_CACHE", scratch.path("cache")).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let (mut killed, racing) = (start(), [start(), start()]);
    std::thread::sleep(std::time::Duration::from_millis(150));
    killed.kill().unwrap();
    killed.wait().unwrap();
    for build in racing {
        succeeded(build.wait_with_output().unwrap());
    }
    let object = || files(&scratch, "b").into_iter().find(|(name, _)| name.ends_with(".o")).unwrap();
    let first = object();
    for (name, entry) in files(&scratch, "cache/kernels") {
        std::fs::write(scratch.path("cache/kernels").join(name), &entry[..entry.len() / 2]).unwrap();
    }
    succeeded(start().wait_with_output().unwrap());
    assert!(object() == first);
}
