use std::path::Path;

use ftgen_formats::LayerSpec;
use ftgen_runtime::bundle::{Family, Key, Problem};
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::profile::{Bandwidth, CpuSetup, GpuSwitch, Hardware, Overlap, Profile, Served, Tuned};
use ftgen_runtime::{Backend, Options, Precision};

const LARGE: [usize; 4] = [3072, 1536, 128, 8];
const SMALL: [usize; 4] = [2048, 512, 256, 8];

fn desktop() -> Hardware {
    Hardware { processor: "desktop".into(), threads: 16, gpu: Some("card".into()) }
}

fn nvfp4(geometry: [usize; 4]) -> Served {
    Served::from(&LayerSpec::uniform("nvfp4", geometry).unwrap())
}

fn entry(layer: Served, cpu_gbps: f64, link_gbps: f64) -> Bandwidth {
    Bandwidth { hardware: desktop(), layer, cpu_gbps, link_gbps, overlap: None }
}

fn profile(bandwidths: impl Into<Vec<Bandwidth>>) -> Profile {
    Profile { bandwidths: bandwidths.into(), ..Profile::default() }
}

fn backend(profile: &Profile, served: &Served) -> Option<Backend> {
    profile.verdict(served, &desktop(), None).map(|verdict| verdict.backend)
}

/// What `work` logs.
fn log_of(work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing::subscriber::with_default(tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish(), work);
    std::fs::read_to_string(file).unwrap()
}

fn add(path: &Path, format: String) {
    let layer = Served { format, geometry: None, expert_bytes: None };
    Profile::update_at(path, |profile| profile.set_bandwidth(entry(layer, 2.0, 1.0))).unwrap();
}

#[test]
fn the_served_geometry_decides_the_verdict_and_the_split() {
    let both = profile([entry(nvfp4(LARGE), 89.7, 25.3), entry(nvfp4(SMALL), 32.2, 25.9)]);
    let [large, small] = [LARGE, SMALL].map(|geometry| both.verdict(&nvfp4(geometry), &desktop(), None).unwrap());
    assert_eq!((large.backend, small.backend), (Backend::Hybrid, Backend::Offload));
    assert!((large.fetch_fraction - 0.220).abs() < 1e-3 && (small.fetch_fraction - 0.446).abs() < 1e-3);

    // Experts of the very same size, at another geometry, measured later.
    let twin = profile([entry(nvfp4(LARGE), 89.7, 25.3), entry(nvfp4([1536, 3072, 128, 8]), 30.0, 25.0)]);
    assert_eq!(backend(&twin, &nvfp4(LARGE)), Some(Backend::Hybrid));
}

/// One test, because a process logs each message only once.
#[test]
fn entries_that_do_not_fit_are_skipped_and_logged_once() {
    let large = profile([entry(nvfp4(LARGE), 89.7, 25.3)]);
    assert_eq!(backend(&large, &nvfp4([3072, 1184, 64, 4])), Some(Backend::Hybrid), "1.3 times off");
    let log = log_of(|| (0..3).for_each(|_| assert_eq!(backend(&large, &nvfp4(SMALL)), None, "4.5 times off")));
    assert_eq!(log.lines().count(), 1);
    let told = ["7.59 MiB", "1.69 MiB", "ftgen bench bw --format nvfp4 --geometry 2048,512,256,8"];
    assert!(told.iter().all(|part| log.contains(part)), "{log}");
    assert_eq!(backend(&large, &Served { format: "q4_k".into(), ..nvfp4(LARGE) }), None);

    let others = [
        Hardware { threads: 8, ..desktop() },
        Hardware { processor: "laptop".into(), ..desktop() },
        Hardware { gpu: Some("newer card".into()), ..desktop() },
    ];
    for other in others {
        let log = log_of(|| assert_eq!(large.verdict(&nvfp4(LARGE), &other, None), None));
        assert!(log.contains(&desktop().to_string()) && log.contains(&other.to_string()), "{log}");
    }
}

#[test]
fn without_sizes_the_format_alone_matches() {
    let sizeless = Served { format: "NVFP4".into(), geometry: None, expert_bytes: None };
    assert_eq!(backend(&profile([entry(nvfp4(LARGE), 89.7, 25.3)]), &sizeless), Some(Backend::Hybrid));
    assert_eq!(backend(&profile([entry(sizeless.clone(), 89.7, 25.3)]), &nvfp4(SMALL)), Some(Backend::Hybrid));
    let both = profile([entry(nvfp4([2048, 768, 128, 8]), 32.2, 25.9), entry(sizeless, 89.7, 25.3)]);
    assert_eq!(backend(&both, &nvfp4(SMALL)), Some(Backend::Offload));
}

#[test]
fn contention_and_fixed_cost_refine_the_plain_rule() {
    let verdict = |cpu_gbps, link_gbps, fixed_us, cached| {
        let overlap = Some(Overlap { cpu_gbps, link_gbps, fixed_us });
        Bandwidth { overlap, ..entry(nvfp4(SMALL), 60.0, 50.0) }.verdict(&nvfp4(SMALL), Some(cached)).backend
    };
    assert_eq!(verdict(55.0, 48.0, 50.0, 0.1), Backend::Hybrid, "the rates add, although their ratio is below 2");
    assert_eq!(verdict(55.0, 48.0, 50.0, 0.9), Backend::Offload, "a lone small miss");
    assert_eq!(verdict(55.0, 48.0, 300.0, 0.1), Backend::Offload, "a slow handshake");
    assert_eq!(verdict(25.0, 25.0, 40.0, 0.1), Backend::Offload, "the two share one memory bus");
}

/// Figures from an H100 host, where `bench decode` found these backends fastest.
#[test]
fn a_nearly_full_cache_turns_only_small_experts_to_offload() {
    let cases = [
        (SMALL, [91.7, 45.7, 74.8, 38.0, 53.8], Backend::Offload),
        (LARGE, [83.4, 46.3, 70.1, 39.1, 152.0], Backend::Hybrid),
    ];
    for (geometry, [cpu, link, cpu_gbps, link_gbps, fixed_us], nearly_full) in cases {
        let overlap = Some(Overlap { cpu_gbps, link_gbps, fixed_us });
        let measured = Bandwidth { overlap, ..entry(nvfp4(geometry), cpu, link) };
        let backends = [0.1, 0.25, 0.9].map(|cached| measured.verdict(&measured.layer, Some(cached)).backend);
        assert_eq!(backends, [Backend::Hybrid, Backend::Hybrid, nearly_full]);
    }
}

#[test]
fn a_cpu_schedule_needs_its_threads_and_a_gpu_schedule_its_card() {
    let problem = Problem { layer: LayerSpec::uniform("q4_k", SMALL).unwrap(), precision: Precision::Fast };
    let (fewer, carded) = (Hardware { threads: 2, ..desktop() }, Hardware { gpu: Some("other".into()), ..desktop() });
    for (family, applies) in [(Family::Cpu, [true, false, true]), (Family::GpuDecode, [true, true, false])] {
        let (key, mut profile) = (Key { family, problem: problem.clone(), target: "any".into() }, Profile::default());
        let (schedule, tried) = ([("knob".into(), 7)].into(), [].into());
        profile.set_schedule(family, Tuned { hardware: desktop(), kernel: key.name(), schedule, tried });
        assert_eq!([&desktop(), &fewer, &carded].map(|hardware| !profile.schedule(&key, hardware).is_empty()), applies);
    }
}

#[test]
fn a_tuned_tier_yields_to_the_user_the_bundle_and_reproducibility() {
    let problem = Problem { layer: LayerSpec::uniform("bf16", SMALL).unwrap(), precision: Precision::Fast };
    let (hardware, isa) = (Hardware::new(&Options::default(), None).unwrap(), Tier::best().to_string());
    let mut profile = Profile::default();
    profile.set_cpu_setup(CpuSetup { hardware, problem: problem.to_string(), isa: isa.clone(), threads: 1 });
    let completed = |isa: Option<&str>, reproducible, offered| {
        let mut options = Options::default();
        (options.isa, options.reproducible) = (isa.map(str::to_owned), reproducible);
        profile.complete(&mut options, &problem, |_| offered).unwrap();
        assert_eq!(Hardware::new(&options, None).unwrap().threads, 1);
        options.isa
    };
    assert_eq!(completed(None, false, true), Some(isa));
    assert_eq!(completed(Some("portable"), false, true).unwrap(), "portable");
    assert_eq!([completed(None, false, false), completed(None, true, true)], [None, None]);
}

#[test]
fn the_tuned_switch_to_gemm_is_for_that_card() {
    let problem = Problem { layer: LayerSpec::uniform("q4_k", SMALL).unwrap(), precision: Precision::Fast };
    let mut profile = Profile::default();
    profile.set_gpu_switch(GpuSwitch { hardware: desktop(), problem: problem.to_string(), max_decode_tokens: 96 });
    assert_eq!(["card", "other"].map(|card| profile.decode_tokens(&problem, card)), [Some(96), None]);
}

#[test]
fn writers_merge_and_a_reader_always_sees_a_whole_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("new/profile.json");
    std::thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                for number in 0..20 {
                    add(path, format!("{writer}-{number}"));
                    serde_json::from_slice::<Profile>(&std::fs::read(path).unwrap()).unwrap();
                }
            });
        }
    });
    add(path, "0-0".into());
    assert_eq!(Profile::load_from(path).bandwidths.len(), 80);
}

#[test]
fn a_damaged_profile_is_set_aside_and_a_newer_one_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("profile.json");
    for (number, text) in (1..).zip([r#"{"version": 1, "bandw"#, "[]", r#"{"version": 1, "schedules": 5}"#]) {
        std::fs::write(path, text).unwrap();
        assert!(log_of(|| assert_eq!(Profile::load_from(path), Profile::default())).contains("damaged"));
        assert_eq!(std::fs::read_to_string(path.with_extension(format!("damaged-{number}.json"))).unwrap(), text);
        add(path, "q4_k".into());
        assert_eq!(Profile::load_from(path).bandwidths.len(), 1);
    }
    std::fs::write(path, r#"{"version": 2}"#).unwrap();
    assert_eq!(Profile::load_from(path), Profile::default());
    assert!(Profile::update_at(path, |_| {}).unwrap_err().to_string().contains("version 2"));
    assert_eq!(std::fs::read_to_string(path).unwrap(), r#"{"version": 2}"#);
}
