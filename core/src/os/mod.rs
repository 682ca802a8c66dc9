//! Every call to the operating system that the standard library does not make for us. A port starts here.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("ftgen runs on Linux, on x86-64 and AArch64");

pub mod child;
pub mod memory;
pub mod pending;
pub mod process;
pub mod registers;
pub mod threads;
pub mod topology;
