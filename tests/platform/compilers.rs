//! Finding the vendors' compilers, and what users are told when there is none.

use std::path::Path;
use std::process::Output;

use ftgen_runtime::gpu::compiler::{self, Compiler, amd};
use ftgen_runtime::gpu::driver::{Target, Vendor};

use crate::{PROBES, with_prelude};

#[test]
fn architectures_are_parsed_strictly() {
    let parts = |name| Target::parse(name).map(|target| (target.vendor, target.sm, target.gfx)).ok();
    assert_eq!(parts("sm_120"), Some((Vendor::Cuda, 120, 0)));
    assert_eq!(parts("gfx90a"), Some((Vendor::Hip, 0, 9)));
    assert_eq!(parts("gfx1201"), Some((Vendor::Hip, 0, 12)));
    for name in ["", "sm_70", "sm_090", "sm_+90", "sm_90 -G", "gfx", "gfx803", "gfx9é", "gfx942:xnack-", "../x"] {
        assert_eq!(parts(name), None, "{name}");
    }
}

pub fn clang() -> Compiler {
    amd::any_clang().expect("clang, which scripts/test installs")
}

fn check_compiler(compiler: &Compiler, name: &str) {
    let target = Target::parse(name).unwrap();
    // The blank line only gets the second past the cache.
    let source = with_prelude(&target, PROBES);
    let [first, second] = ["", "\n"].map(|end| compiler.compile(&format!("{source}{end}"), &target).unwrap());
    assert!(first.starts_with(b"\x7fELF") && first == second, "{} is not reproducible", compiler.version);
    let complaint = compiler.compile("int x = undefined_name;", &target).unwrap_err().to_string();
    assert!(complaint.contains("undefined_name") && complaint.contains(name), "{complaint}");
}

#[test]
fn nvrtc_and_clang_are_reproducible_and_report_a_mistake() {
    check_compiler(compiler::find(Vendor::Cuda).unwrap(), "sm_75");
    check_compiler(&clang(), "gfx1201");
}

#[test]
fn hiprtc_is_reproducible_and_reports_a_mistake() {
    check_compiler(&amd::hiprtc().unwrap(), "gfx90a");
}

#[test]
fn a_card_that_nvrtc_does_not_list_gets_ptx_for_the_nearest_below() {
    for (name, nearest) in [("sm_990", "sm_121"), ("sm_107", "sm_103")] {
        let target = Target::parse(name).unwrap();
        let image = String::from_utf8(compiler::compile(&with_prelude(&target, PROBES), &target).unwrap()).unwrap();
        assert!(image.contains(".entry primitives") && image.ends_with('\0'));
        assert!(image.contains(&format!(".target {nearest}")), "{name}");
    }
}

#[test]
fn users_may_name_a_capability_or_a_card() {
    for (names, architecture) in [
        (&["8.9", "89", "SM_89", "sm89", "RTX 4090", "NVIDIA GeForce RTX 4060 Ti", "4090", "L40S"][..], "sm_89"),
        (&["RTX 2000 Ada", "rtx-6000-ada"], "sm_89"),
        (&["rtx3090", "A10G", "RTX A6000", "A40"], "sm_86"),
        (&["A100-SXM4-80GB"], "sm_80"),
        (&["12.0", "RTX 5090"], "sm_120"),
        (&["NVIDIA H100 80GB HBM3"], "sm_90"),
        (&["Radeon RX 7900 XTX", "GFX1100"], "gfx1100"),
    ] {
        names.iter().for_each(|name| assert_eq!(Target::from_user(name).unwrap().name, architecture, "{name}"));
    }
    ["7.0", "GTX 1080", "V100", ""].iter().for_each(|name| assert!(Target::from_user(name).is_err(), "{name}"));
}

/// Runs ftgen with no environment but these variables.
fn ftgen(arguments: &str, variables: &[(&str, &Path)]) -> (Output, String) {
    let mut command = ftgen_testkit::ftgen!();
    let output = command.args(arguments.split(' ')).env_clear().envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, text)
}

#[test]
fn nvrtc_is_found_in_a_virtual_environment() {
    let environment = tempfile::tempdir().unwrap();
    let wheel = environment.path().join("lib/python3.12/site-packages/nvidia/cu13");
    std::fs::create_dir_all(&wheel).unwrap();
    let nvrtc = compiler::find(Vendor::Cuda).unwrap();
    std::os::unix::fs::symlink(nvrtc.path.parent().unwrap(), wheel.join("lib")).unwrap();
    let (_, report) = ftgen("doctor", &[("VIRTUAL_ENV", environment.path())]);
    assert!(report.contains("NVRTC 1"), "{report}");
}

#[test]
fn a_missing_or_foreign_library_is_a_message() {
    let (missing, foreign) = (Path::new("/nonexistent/library.so"), Path::new("libc.so.6"));
    for library in [missing, foreign] {
        let (output, report) =
            ftgen("doctor", &[("FTGEN_NVRTC", library), ("FTGEN_HIPRTC", library), ("FTGEN_HIP", library)]);
        assert!(matches!(output.status.code(), Some(0 | 1)) && !report.contains("panicked"), "{report}");
        assert!(report.contains(library.to_str().unwrap()), "{report}");
    }
}

/// A driver and an NVRTC 12 that only tell their versions, beside the real NVRTC 13.
#[test]
fn nvrtc_is_chosen_to_fit_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let mock = |name: &str, source: &str| {
        let (file, library) = (folder.path().join("mock.c"), folder.path().join(name));
        std::fs::write(&file, source).unwrap();
        let mut cc = std::process::Command::new("cc");
        assert!(cc.args(["-shared", "-fPIC", "-o"]).args([&library, &file]).status().unwrap().success());
        library
    };
    let driver =
        |version| mock("libcuda.so.1", &format!("int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }}"));
    let newer = &compiler::find(Vendor::Cuda).unwrap().path;
    std::os::unix::fs::symlink(newer, folder.path().join("libnvrtc.so.13")).unwrap();
    let chosen = |named: Option<&Path>| {
        let variables = [("LD_LIBRARY_PATH", folder.path()), ("FTGEN_NVRTC", named.unwrap_or("".as_ref()))];
        let (_, report) = ftgen("doctor", &variables);
        report.lines().find(|line| line.contains("CUDA compiler")).expect(&report).to_owned()
    };

    driver(12040);
    let refusal = chosen(None);
    assert!(refusal.starts_with("missing") && refusal.contains("newer than the driver"), "{refusal}");
    assert!(refusal.contains("ftgen[cuda12]"), "{refusal}");
    let idle = "GetNumSupportedArchs GetSupportedArchs CreateProgram CompileProgram DestroyProgram GetErrorString \
                GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN GetPTXSize GetPTX";
    let idle: String = idle.split(' ').map(|name| format!("int nvrtc{name}() {{ return 0; }}\n")).collect();
    let older = mock("libnvrtc.so.12", &(idle + "int nvrtcVersion(int *a, int *b) { *a = 12, *b = 8; return 0; }"));
    assert!(chosen(None).starts_with("ok") && chosen(None).contains("NVRTC 12.8"));
    driver(13000);
    assert!(chosen(None).contains("NVRTC 13"));
    assert!(chosen(Some(&older)).contains("NVRTC 12.8"));
}
