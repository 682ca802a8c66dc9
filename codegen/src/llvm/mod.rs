//! Compiles textual LLVM IR for a tier.

mod library;

use ftgen_core::object::Image;
use ftgen_core::tier::Tier;
use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, RelocMode, Target, TargetTriple};

use crate::{Error, Result};
pub use library::{Llvm, open};

const PASSES: &str = "default<O3>";

/// An ELF object that the runtime can load: it calls no library and holds no writable data.
pub fn compile(ir: &str, tier: Tier) -> Result<Vec<u8>> {
    let object = emit(ir, tier, FileType::Object)?;
    Image::link(&object).map_err(|cause| rejected(tier, cause))?;
    Ok(object)
}

/// [`compile`], through the kernel cache. A hit needs no LLVM, so the key has only its major version.
pub fn compile_cached(ir: &str, tier: Tier) -> Result<Vec<u8>> {
    let inputs = [ir, tier.triple(), tier.processor(), &tier.features(), PASSES, &library::MAJOR.to_string()];
    ftgen_core::disk::compile_cached(&inputs, || compile(ir, tier))
}

pub fn assembly(ir: &str, tier: Tier) -> Result<String> {
    Ok(String::from_utf8_lossy(&emit(ir, tier, FileType::Assembly)?).into_owned())
}

fn rejected(tier: Tier, cause: impl std::fmt::Display) -> Error {
    Error::Compile(format!("a kernel does not compile for {tier}: {cause}"))
}

/// Each call has a context and a target machine of its own, so calls may run in parallel.
fn emit(ir: &str, tier: Tier, kind: FileType) -> Result<Vec<u8>> {
    open()?;
    let failed = |message: inkwell::support::LLVMString| rejected(tier, message.to_string());
    let triple = TargetTriple::create(tier.triple());
    let (level, features) = (OptimizationLevel::Aggressive, tier.features());
    let machine = Target::from_triple(&triple)
        .map_err(failed)?
        .create_target_machine(&triple, tier.processor(), &features, level, RelocMode::PIC, CodeModel::Small)
        .ok_or_else(|| rejected(tier, "LLVM has no such target"))?;

    let context = Context::create();
    let source = MemoryBuffer::create_from_memory_range_copy(ir.as_bytes(), "kernel");
    let module = context.create_module_from_ir(source).map_err(failed)?;
    module.set_triple(&triple);
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    module.verify().map_err(failed)?;
    module.run_passes(PASSES, &machine, PassBuilderOptions::create()).map_err(failed)?;
    Ok(machine.write_to_memory_buffer(&module, kind).map_err(failed)?.as_slice().to_vec())
}
