use std::process::Command;

use ftgen::embed::Settings;
use ftgen_codegen::Problem;
use ftgen_runtime::profile::{GpuSwitch, Hardware, Profile};
use ftgen_testkit::gpu::Card;

use super::*;

/// The profile's place is in the environment, so the checks run in a process that has only a new home and a compiler.
#[test]
fn the_profile_decides_only_what_was_not_asked() {
    const NAME: &str = "options::the_profile_decides_only_what_was_not_asked";
    if std::env::var_os("PATH").is_some() {
        let (folder, mut child) = (tempfile::tempdir().unwrap(), Command::new(std::env::current_exe().unwrap()));
        child.args(["--exact", NAME]).env_clear().env("HOME", folder.path());
        child.envs(std::env::vars_os().filter(|(name, _)| name == "FTGEN_NVRTC"));
        let output = String::from_utf8(child.output().unwrap().stdout).unwrap();
        return assert!(output.contains("1 passed"), "{output}");
    }
    let card = Card::emulated("sm_90");
    let hardware = Hardware::new(&Options::default(), Some(&card.device().info().name)).unwrap();
    let problem = Problem { layer: layer(), precision: Default::default() }.to_string();
    Profile::update(|profile| profile.set_gpu_switch(GpuSwitch { hardware, problem, max_decode_tokens: 96 })).unwrap();
    let switch = |options: &Options| card.setup(&model(&[layer()]), options).options().max_decode_tokens;
    let from_text = |text| switch(&Settings::parse(text).unwrap().run);
    assert_eq!(from_text("{}"), 96);
    assert_eq!(from_text(r#"{"max_decode_tokens": 64}"#), 64);
    assert_eq!(from_text(r#"{"ignore_profile": true}"#), 64);
    assert_eq!(from_text(r#"{"backend": "hybrid"}"#), 64);
    assert_eq!(switch(&Options::default()), 64);
}

#[test]
fn float_weights_take_the_grouped_products_sooner_where_experts_are_few() {
    let card = Card::emulated("sm_90");
    let switch = |format, text| {
        let options = Settings::parse(text).unwrap().run;
        card.setup(&model(&[uniform(format)]), &options).options().max_decode_tokens
    };
    let untuned = r#"{"ignore_profile": true}"#;
    assert_eq!(["bf16", "fp8_e4m3", "q4_k"].map(|format| switch(format, untuned)), [8, 8, 64]);
    assert_eq!(switch("bf16", r#"{"ignore_profile": true, "reproducible": true}"#), 64);
    assert_eq!(switch("bf16", r#"{"max_decode_tokens": 64}"#), 64);
}

#[test]
fn other_weights_stay_on_the_decode_kernels_longer_where_experts_are_many() {
    let card = Card::emulated("sm_90");
    let switch = |format, experts, text| {
        let (layer, options) = (LayerSpec { experts, top_k: 8, ..uniform(format) }, Settings::parse(text).unwrap().run);
        card.setup(&model(&[layer]), &options).options().max_decode_tokens
    };
    let untuned = r#"{"ignore_profile": true}"#;
    assert_eq!(["bf16", "nvfp4", "q4_k", "iq2_xxs"].map(|format| switch(format, 256, untuned)), [48, 64, 96, 128]);
    assert_eq!(switch("q4_k", 512, untuned), 128, "one chunk");
    assert_eq!(switch("q4_k", 256, r#"{"max_decode_tokens": 64}"#), 64);
    assert_eq!(switch("q4_k", 256, r#"{"backend": "offload", "slots": 16}"#), 64);
}
