//! The GPU drivers, compilers and preludes.

mod compilers;
mod driver;
mod emulator;
mod hip;
mod machine_code;
mod prelude;
mod serving;

use ftgen_runtime::gpu::driver::Target;

/// `kernels` after the target's prelude.
fn with_prelude(target: &Target, kernels: &str) -> String {
    ftgen_codegen::render("gpu/vendor/prelude.cu.tera", &serde_json::json!({ "target": target })).unwrap() + kernels
}

/// Kernels for the tests of the preludes and the drivers, in one module so that each card compiles once.
const PROBES: &str = include_str!("probes.cu");
