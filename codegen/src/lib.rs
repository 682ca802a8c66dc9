//! The kernel generator: from a key and a schedule to source, and from source to machine code.
//!
//! This crate is a part of ftgen. The stable interface is what `ftgen` and `ftgen-runtime` export.

mod assembly;
mod build;
mod cpu;
pub mod gpu;
pub mod graph;
pub mod llvm;
mod render;
mod rest;
mod schedule;

pub use assembly::assembly;
pub use build::{build_bundle, build_or_keep_source, build_unit, build_unit_or_source, generate, knobs};
pub use ftgen_core::bundle::{Family, Key, Problem, Unit};
pub use ftgen_core::{Error, Result};
pub use render::{Generated, render};
pub use schedule::{Knob, Schedule};
