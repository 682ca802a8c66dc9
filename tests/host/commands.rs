//! `ftgen bench bw` and `ftgen tune`, as a user runs them. No test asserts a speed.

use std::process::{Command, Output, Stdio};

use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::profile::{CpuSetup, Hardware, Profile, Tuned};
use ftgen_runtime::{Bundle, Options, Precision};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::Value;
use tempfile::TempDir;

const BW: &str = "bench bw --geometry 256,64,8,2 --footprint 1 --turn 1 --rounds 1 --threads 2";
/// Other tests run beside these.
const TUNE: &str = "tune --even-if-busy config.json --format q4_0 --kernels cpu --batch 1,4 --footprint 1 --threads 1";

/// A folder to work in, with a cache and a tiny model of its own.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let config = r#"{"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 64, "num_experts": 8,
            "num_experts_per_tok": 2, "num_hidden_layers": 1, "hidden_act": "silu"}"#;
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = ftgen_testkit::ftgen!();
        command.args(line.split(' ')).current_dir(&self.0).env("FTGEN_CACHE", self.0.path());
        command
    }

    fn run(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "{line}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    fn profile(&self) -> Profile {
        Profile::load_from(&self.0.path().join("profile.json"))
    }

    fn picture(&self) -> String {
        std::fs::read_to_string(self.0.path().join("plot.svg")).unwrap()
    }
}

#[test]
fn bw_shows_that_the_two_arms_read_differently() {
    let report = User::new().json(&format!("{BW} --format Q4_K,bf16 --batch 1,32 --isa portable"));
    assert_eq!(report["cases"].as_array().unwrap().len(), 4);
    for case in report["cases"].as_array().unwrap() {
        let number = |key: &str| case[key].as_f64().unwrap_or_else(|| panic!("no {key} in {case}"));
        let shape = ["hidden", "intermediate", "experts", "top_k", "threads"].map(number);
        assert_eq!((shape, number("routes")), ([256.0, 64.0, 8.0, 2.0, 2.0], 2.0 * number("batch")));
        assert_eq!((number("expert_reads"), number("expert_reads_no_dedup")), (number("unique"), number("routes")));
        assert!(if number("batch") == 1.0 { number("reuse") == 1.0 } else { number("reuse") >= 8.0 });
        let bytes = 3.0 * 256.0 * 64.0 * if case["format"] == "q4_k" { 4.5 } else { 16.0 } / 8.0;
        assert!((number("gbps") * number("step_us") * 1e3 / (number("unique") * bytes) - 1.0).abs() < 1e-9);
        assert!(number("step_us_no_dedup") > 0.0 && case["isa"].as_str().unwrap().starts_with("portable"));
    }
}

#[test]
fn bw_replays_a_trace() {
    let user = User::new();
    let ids = [[3i32, 5]; 6].as_flattened().iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>();
    let ids = TensorView::new(Dtype::I32, vec![6, 1, 2], &ids).unwrap();
    safetensors::serialize_to_file([("ids", ids)], None, &user.0.path().join("trace")).unwrap();
    let case = &user.json(&format!("{BW} --format q4_0 --batch 4 --trace trace"))["cases"][0];
    assert!(case["routes"] == 8 && case["unique"] == 2.0 && case["expert_reads"] == 2.0, "{case}");
    let refused = user.command("bench bw --format q4_0 --geometry 64,64,4,2 --trace trace").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("the trace takes 2 of 6 experts"));
}

#[test]
#[ignore = "needs a GPU"]
fn bw_stores_a_verdict_for_the_card() {
    let user = User::new();
    let report = user.json(&format!("{BW} --format q4_0"));
    let [entry] = &user.profile().bandwidths[..] else { panic!("not one entry: {report}") };
    assert!(entry.hardware.gpu.is_some() && entry.layer.geometry == Some([256, 64, 8, 2]));
    assert!(entry.link_gbps > 0.0 && entry.overlap.unwrap().cpu_gbps > 0.0);
    assert!(["hybrid", "offload"].contains(&report["verdicts"][0]["backend"].as_str().unwrap()));
}

#[test]
fn bw_prints_narrow_tables_and_draws_them() {
    let user = User::new();
    let text = user.run(&format!("{BW} --format iq2_xxs+iq2_xxs+q2_k --batch 1,8 --plot plot.svg"));
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    assert!(["2 threads", "memory read", "reuse", "speed-up"].iter().all(|part| text.contains(part)), "{text}");
    assert!(["<svg", "read ceiling", "gain", "2 threads"].iter().all(|part| user.picture().contains(part)));
}

#[test]
fn bad_arguments_name_their_cause() {
    let user = User::new();
    let cases = [
        ("bench bw --geometry 1,2,3", 2, "four numbers"),
        ("bench bw --geometry 100,64,8,2", 1, "multiple of 32"),
        ("bench bw --batch 0", 2, "--batch"),
        ("bench bw --format q9", 1, "q9"),
        ("bench bw --isa sse9", 1, "sse9"),
        ("bench bw --format q4_0 --footprint 999999999", 1, "TiB"),
        ("bench bw --plot absent/plot.svg", 2, "folder"),
        ("bench bw --set nonsense=1", 1, "nonsense"),
        ("tune config.json --budget 0", 2, "above zero"),
        ("tune absent.gguf", 1, "absent.gguf"),
    ];
    for (line, code, cause) in cases {
        let Output { status, stdout, stderr } = user.command(line).output().unwrap();
        assert_eq!((status.code(), stdout.len()), (Some(code), 0), "{line}");
        assert!(String::from_utf8_lossy(&stderr).contains(cause), "{line}: {}", String::from_utf8_lossy(&stderr));
    }
}

#[test]
fn a_missing_llvm_says_what_to_install() {
    let user = User::new();
    for path in ["absent.so", "libc.so.6", "./config.json"] {
        let output = user.command(BW).env("FTGEN_LLVM", path).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(path) && message.contains("rustup"), "{message}");
    }
}

#[test]
fn a_killed_sweep_resumes_where_it_stopped() {
    let user = User::new();
    // Small waves, so that some are left whatever the number of cores.
    let mut first =
        user.command(TUNE).env("RAYON_NUM_THREADS", "2").stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    while user.profile().schedules.is_empty() && first.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    first.kill().and_then(|()| first.wait()).unwrap();
    // A winner is checked again, and on a busy machine it may lose, which starts the sweep anew.
    Profile::update_at(&user.0.path().join("profile.json"), |profile| profile.schedules[0].schedule.clear()).unwrap();
    let Tuned { tried, .. } = user.profile().schedules.remove(0);

    let report = user.json(&format!("{TUNE} --plot plot.svg"));
    let [sweep] = &report["sweeps"].as_array().unwrap()[..] else { panic!("the tier was swept again: {report}") };
    let trials = sweep["trials"].as_array().unwrap();
    assert!(sweep["complete"] == true && !tried.is_empty() && !trials.is_empty());
    assert!(trials.iter().all(|trial| !tried.contains(trial["variant"].as_str().unwrap())), "{sweep}");
    let reasons = trials.iter().filter_map(|trial| trial["skipped"].as_str());
    assert_eq!(reasons.filter(|why| why.contains("wrong") || why.contains("reproducible")).count(), 0, "{sweep}");
    assert_eq!(serde_json::to_value(&user.profile().schedules[0].schedule).unwrap(), sweep["schedule"]);
    assert!(user.picture().contains("speed-up"));
}

#[test]
fn build_uses_the_profile_unasked_and_survives_a_stale_one() {
    let user = User::new();
    let problem = Problem { layer: LayerSpec::uniform("q4_0", [256, 64, 8, 2]).unwrap(), precision: Precision::Fast };
    let key = Key { family: Family::Cpu, problem, target: Tier::best().to_string() };
    let knob = ftgen_codegen::knobs(&key).remove(0);
    let other = *knob.candidates.iter().find(|value| **value != knob.default).unwrap();
    // The sweep chose one thread, and tuned the schedule for that.
    let all = Hardware::new(&Options::default(), None).unwrap();
    let (one, isa) = (Hardware { threads: 1, ..all.clone() }, key.target.clone());
    let setup = CpuSetup { hardware: all, problem: key.problem.to_string(), isa, threads: 1 };
    for (stored, used) in [(other, other), (-7, knob.default)] {
        let schedule = Schedule::default().with(knob.name, stored).with("retired", 1).0;
        let tuned = Tuned { hardware: one.clone(), kernel: key.name(), schedule, tried: [].into() };
        let store = |profile: &mut Profile| {
            profile.set_cpu_setup(setup.clone());
            profile.set_schedule(key.family, tuned);
        };
        Profile::update_at(&user.0.path().join("profile.json"), store).unwrap();
        user.run(&format!("build config.json --format q4_0 --cpu {} --gpu none --precision fast -o out", key.target));
        let expected = ftgen_codegen::generate(&key, &Schedule::default().with(knob.name, used)).unwrap();
        let unit = Bundle::open(user.0.path().join("out")).unwrap().units.remove(0);
        assert!(unit.source == expected.source && unit.plan == expected.plan, "{}={stored}", knob.name);
    }
}

#[test]
fn a_spent_budget_is_reported() {
    assert!(User::new().run(&format!("{TUNE} --budget 0.001")).contains("run the command again"));
}

#[test]
fn a_busy_machine_is_noticed_and_nothing_is_stored_from_it() {
    let (user, done) = (User::new(), std::sync::atomic::AtomicBool::new(false));
    let tune = std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !done.load(std::sync::atomic::Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let output = user.command(&format!("{} --budget 8 --json", TUNE.replace(" --even-if-busy", ""))).output();
        done.store(true, std::sync::atomic::Ordering::Relaxed);
        output.unwrap()
    });
    assert!(String::from_utf8_lossy(&tune.stderr).contains("the machine is busy"));
    assert_eq!(serde_json::from_slice::<Value>(&tune.stdout).unwrap()["busy"], true);
    assert_eq!(user.profile(), Profile::default());
}
