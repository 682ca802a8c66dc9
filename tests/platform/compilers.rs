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
fn a_card_newer_than_nvrtc_gets_ptx() {
    let target = Target::parse("sm_990").unwrap();
    let image =
        String::from_utf8(compiler::compile_for_card(&with_prelude(&target, PROBES), &target).unwrap()).unwrap();
    assert!(image.contains(".entry primitives") && image.ends_with('\0'));
    assert!(compiler::compile("", &target).is_err());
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
