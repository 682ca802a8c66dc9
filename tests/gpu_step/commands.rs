//! `ftgen bench cache` and `ftgen bench decode`, as users run them.

use std::path::Path;
use std::process::Output;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;

fn write_trace(path: &Path, name: &str, shape: &[usize], ids: &[i16]) {
    let bytes: Vec<_> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    let tensor = TensorView::new(Dtype::I16, shape.to_vec(), &bytes).unwrap();
    std::fs::write(path, safetensors::serialize([(name, tensor)], None).unwrap()).unwrap();
}

fn bench(arguments: &str, trace: &Path) -> Output {
    let mut command = ftgen_testkit::ftgen!();
    command.env("FTGEN_CACHE", trace.with_file_name("cache")).arg("bench").args(arguments.split(' '));
    command.arg("--json").arg("--trace").arg(trace).output().unwrap()
}

fn report(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn bench_cache_replays_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.safetensors");
    // Ten tokens with the same four experts, two in each layer.
    write_trace(&trace, "ids", &[10, 2, 3], &[0, 5, -1, 2, -1, 3].repeat(10));
    for (arguments, hit_rate, fetch_rate) in [
        ("--slots 4", 0.9, 0.1),
        ("--slots 0", 0.0, 0.0),
        ("--slots 2 --policy lru", 0.0, 1.0),
        ("--slots 2 --policy lru --pools layer", 0.45, 0.05),
        ("--slots 4 --fetch-fraction 0.5", 0.85, 0.1),
    ] {
        let report = report(bench(&format!("cache {arguments}"), &trace));
        assert_eq!((&report["hit_rate"], &report["fetch_rate"]), (&hit_rate.into(), &fetch_rate.into()), "{arguments}");
    }
}

#[test]
fn bench_cache_models_guesses_and_drafts() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.safetensors");
    let view =
        |values: &'static [i16]| TensorView::new(Dtype::I16, vec![4, 1, 2], bytemuck::cast_slice(values)).unwrap();
    let tensors = [("ids", view(&[0, 1, 0, 1, 2, 3, 2, 3])), ("guess", view(&[-1, -1, 1, 7, 0, 2, 3, 2]))];
    std::fs::write(&trace, safetensors::serialize(tensors, None).unwrap()).unwrap();
    for (arguments, figures) in [
        // Of the four misses, 2 is fetched early, since the better guess is cached. 7 is fetched in vain.
        ("--slots 8 --look-ahead 1", [Some(0.5), Some(0.25), Some(0.5)]),
        ("--slots 0 --look-ahead 2", [Some(0.0), Some(0.5), Some(2.0 / 6.0)]),
        // Only the right guesses, 1 and 2 and then 3, enter the cache, and 2 is a hit after that.
        ("--slots 8 --look-ahead 2 --fetch-fraction 0", [Some(0.125), Some(3.0 / 7.0), Some(0.4)]),
        // Two sequences meet each expert in both steps, and two drafted tokens in one.
        ("--slots 8 --batch 2", [Some(0.5), None, None]),
        ("--slots 8 --batch 2 --drafts", [Some(0.0), None, None]),
    ] {
        let report = report(bench(&format!("cache {arguments}"), &trace));
        assert_eq!(["hit_rate", "covered", "wasted"].map(|name| report[name].as_f64()), figures, "{arguments}");
    }
}

#[test]
fn bad_traces_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.safetensors");
    let assert_refused = |arguments, cause| {
        let output = bench(arguments, &trace);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && output.stdout.is_empty() && message.contains(cause), "{message}");
    };
    assert_refused("cache --slots 1", "No such file");
    std::fs::write(&trace, "routes").unwrap();
    assert_refused("cache --slots 1", "no safetensors file");
    for (name, shape, id, cause) in [
        ("routes", &[1, 1, 1][..], 0, "no tensor `ids`"),
        ("ids", &[1, 1], 0, "shape"),
        ("ids", &[1, 1, 1], -2, "-2 is out of range"),
        ("ids", &[1, 1, 1], 5000, "5000 is out of range"),
        ("ids", &[1, 1, 1], -1, "no expert"),
    ] {
        write_trace(&trace, name, shape, &[id]);
        assert_refused("cache --slots 1", cause);
    }
    write_trace(&trace, "ids", &[1, 1, 1], &[32]);
    assert_refused("decode granite-3.1-1b-a400m", "the model has 32");
    assert_refused("cache --slots 1 --look-ahead 1", "needs a trace with `guess`");
}

#[test]
fn bench_decode_runs_on_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.safetensors");
    write_trace(&trace, "ids", &[2, 1, 2], &[0, 31, 7, -1]);
    let arguments = "decode granite-3.1-1b-a400m --format q4_0 --layers 2 --backend cpu --tokens 3 --batch 1,2";
    let cases = &report(bench(arguments, &trace))["cases"];
    assert_eq!((&cases[0]["backend"], &cases[1]["batch"]), (&"cpu".into(), &2.into()));
    assert!(cases[1]["step_us"].as_f64().unwrap() > 0.0 && cases[1]["rel_error"].as_f64().unwrap() < 0.025);
}
