//! `ftgen bench prefill`, as a user runs it.

use serde_json::Value;

/// Runs in a folder that holds `counts.txt`, and returns the standard output or error.
fn bench(counts: &str, flags: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("counts.txt"), counts).unwrap();
    let mut command = ftgen_testkit::ftgen!();
    command.args(["bench", "prefill"]).args(flags.split(' ')).current_dir(&folder).env("FTGEN_CACHE", folder.path());
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn check_sweep(backend: &str, matrices: f64) {
    let flags = format!("--backend {backend} --format int4_sym --counts counts.txt -n 64 -k 32 --mode full --json");
    let report: Value = serde_json::from_str(&bench("70 0 3", &flags).unwrap()).unwrap();
    assert_eq!([&report["rows"], &report["active"], &report["experts"]], [73, 2, 3]);
    let (case, number) = (&report["cases"][0], |value: &Value| value.as_f64().unwrap());
    let sweep = case["thresholds"].as_array().unwrap();
    assert_eq!(sweep.iter().map(|at| &at["threshold"]).collect::<Vec<_>>(), [64, 128, 256, 512, 1024]);
    assert!(sweep.iter().all(|at| number(&at["ms"]) >= number(&case["pad_and_clip_ms"])));
    let flops = number(&case["tflops"]) * 1e9 * number(&case["pad_and_clip_ms"]).min(number(&case["ragged_ms"]));
    assert!((flops / (2.0 * matrices * 73.0 * 64.0 * 32.0) - 1.0).abs() < 1e-9, "only useful operations count");
}

#[test]
fn the_full_mode_sweeps_thresholds_on_the_cpu() {
    check_sweep("cpu", 3.0);
}

#[test]
#[ignore = "needs a GPU"]
fn the_full_mode_sweeps_thresholds_on_the_gpu() {
    check_sweep("gpu", 1.0);
}

#[test]
fn the_summary_is_a_table_at_the_default_threshold() {
    let table = bench("9,1", "--backend cpu --format bf16 --counts counts.txt -n 32 -k 32 --api wrapper").unwrap();
    assert!(table.contains("wrapper") && table.contains("speed-up"), "{table}");
    assert!(table.lines().any(|line| line.starts_with("bf16") && line.ends_with(" 256")), "{table}");
}

#[test]
fn a_whole_layer_is_timed_at_each_batch_size() {
    let flags = "--backend cpu --case layer --format q8_0 --geometry 64,32,4,2 --tokens 1,40 --json";
    let report: Value = serde_json::from_str(&bench("", flags).unwrap()).unwrap();
    assert_eq!([0, 1].map(|case| &report["cases"][case]["tokens"]), [1, 40]);
}

#[test]
fn bad_input_is_named() {
    let cases = [
        ("--counts counts.txt", "\"x\" is not a number of rows"),
        ("--counts absent.txt", "absent.txt"),
        ("--format int5", "int5"),
        ("-k 100", "multiple of 32"),
        ("--case stream", "needs a GPU"),
        ("--case layer --geometry 65536,32,4,4 --tokens 262144", "the limit"),
    ];
    for (flags, cause) in cases {
        let error = bench("4 x", &format!("--backend cpu {flags}")).unwrap_err();
        assert!(error.contains(cause), "{flags}: {error}");
    }
}
