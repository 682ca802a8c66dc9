//! What ftgen's tests share.

pub mod gpu;
pub mod layers;

/// A command that runs the `ftgen` binary. `FTGEN_BIN` names it where the tests were copied to another machine.
#[macro_export]
macro_rules! ftgen {
    () => {
        std::process::Command::new(std::env::var_os("FTGEN_BIN").unwrap_or(env!("CARGO_BIN_EXE_ftgen").into()))
    };
}
