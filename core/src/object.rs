//! Loads a kernel's ELF object into executable memory, with no linker.
//!
//! Kernels hold only code and constants and call nothing outside themselves, so every relocation is relative.

use std::collections::HashMap;

use memmap2::Mmap;
use object::elf;
use object::{
    Architecture, Object as _, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionKind, SymbolKind,
};

use super::tier::Arch;
use crate::{Error, Result};

/// AArch64 addresses data by 4 KiB pages, so an image is relocated for a base that is a multiple of this.
const PAGE_BYTES: usize = 4096;

/// Executable code. Pointers from [`Object::function`] are valid while it lives.
#[derive(Debug)]
pub struct Object {
    code: Mmap,
    functions: HashMap<String, usize>,
}

/// An object's sections, laid out and relocated. It can be made on any machine.
pub struct Image {
    arch: Arch,
    /// To be placed at a multiple of the page size.
    pub bytes: Vec<u8>,
    /// Offsets into the bytes.
    pub functions: HashMap<String, usize>,
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::Bundle(format!("cannot load the CPU kernel: {cause}"))
}

impl Object {
    pub fn load(object: &[u8]) -> Result<Self> {
        let Image { arch, bytes, functions } = Image::link(object)?;
        if arch != Arch::HOST {
            return Err(refused(format!("it is for {}, and this processor is {}", arch.name(), Arch::HOST.name())));
        }
        let denied = |cause| Error::Unavailable(format!("cannot map executable memory for CPU kernels: {cause}"));
        Ok(Self { code: crate::os::memory::executable(&bytes).map_err(denied)?, functions })
    }

    pub fn function(&self, name: &str) -> Result<*const u8> {
        let offset = self.functions.get(name).ok_or_else(|| refused(format!("it has no function {name}")))?;
        Ok(self.code[*offset..].as_ptr())
    }
}

impl Image {
    /// Refuses undefined symbols, writable data and absolute addresses.
    pub fn link(object: &[u8]) -> Result<Self> {
        let file = object::File::parse(object).map_err(refused)?;
        let arch = match file.architecture() {
            Architecture::X86_64 => Arch::X86_64,
            Architecture::Aarch64 => Arch::Aarch64,
            other => return Err(refused(format!("it is for {other:?}"))),
        };
        let undefined = file.symbols().filter(ObjectSymbol::is_undefined).filter_map(|symbol| symbol.name().ok());
        let undefined: Vec<_> = undefined.filter(|name| !name.is_empty()).collect();
        if !undefined.is_empty() {
            return Err(refused(format!("it refers to {}, outside itself", undefined.join(", "))));
        }

        let (mut bytes, mut starts) = (Vec::new(), HashMap::new());
        for section in file.sections().filter(|section| section.size() > 0 && section.name() != Ok(".eh_frame")) {
            match section.kind() {
                SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString => {
                    let start = bytes.len().next_multiple_of((section.align() as usize).clamp(1, PAGE_BYTES));
                    bytes.resize(start, 0);
                    bytes.extend_from_slice(section.data().map_err(refused)?);
                    starts.insert(section.index(), start);
                }
                SectionKind::Data | SectionKind::UninitializedData | SectionKind::Tls => {
                    return Err(refused(format!("it has writable data in {}", section.name().map_err(refused)?)));
                }
                _ => {}
            }
        }

        let size = bytes.len();
        let locate = |symbol: &object::Symbol| {
            let offset = starts.get(&symbol.section_index()?)?.checked_add(symbol.address() as usize)?;
            (offset < size).then_some(offset)
        };
        for section in file.sections() {
            let Some(&start) = starts.get(&section.index()) else { continue };
            for (offset, relocation) in section.relocations() {
                let (RelocationTarget::Symbol(index), RelocationFlags::Elf { r_type }) =
                    (relocation.target(), relocation.flags())
                else {
                    return Err(refused("a relocation has no symbol"));
                };
                let symbol = file.symbol_by_index(index).map_err(refused)?;
                let target = locate(&symbol).ok_or_else(|| refused("a relocation points outside the code"))?;
                let place = start.saturating_add(offset as usize);
                let word = bytes.get_mut(place..).and_then(<[u8]>::first_chunk_mut);
                let word = word.ok_or_else(|| refused("a relocation lies outside the code"))?;
                let target = (target as i64).wrapping_add(relocation.addend());
                let patched = relocate(arch, r_type, u32::from_le_bytes(*word), target, place as i64);
                *word = patched.ok_or_else(|| refused(format!("relocation {r_type:?} is not relative")))?.to_le_bytes();
            }
        }

        let exported = file.symbols().filter(|symbol| symbol.is_global() && symbol.kind() == SymbolKind::Text);
        let functions =
            exported.filter_map(|symbol| Some((symbol.name().ok()?.to_owned(), locate(&symbol)?))).collect();
        Ok(Self { arch, bytes, functions })
    }
}

/// The `word` at `place`, made to refer to `target`. Kernels are far smaller than the shortest reach, 128 MiB.
fn relocate(arch: Arch, kind: elf::RelocationType, word: u32, target: i64, place: i64) -> Option<u32> {
    let distance = target.wrapping_sub(place) as u32;
    if arch == Arch::X86_64 {
        return matches!(kind, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32).then_some(distance);
    }
    let in_page = |scale: u32| word | (target as u32 & 0xfff) >> scale << 10;
    Some(match kind {
        elf::R_AARCH64_PREL32 => distance,
        elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => word | (distance >> 2 & 0x3ff_ffff),
        elf::R_AARCH64_ADR_PREL_PG_HI21 => {
            let pages = ((target >> 12) - (place >> 12)) as u32;
            word | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5
        }
        elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => in_page(0),
        elf::R_AARCH64_LDST16_ABS_LO12_NC => in_page(1),
        elf::R_AARCH64_LDST32_ABS_LO12_NC => in_page(2),
        elf::R_AARCH64_LDST64_ABS_LO12_NC => in_page(3),
        elf::R_AARCH64_LDST128_ABS_LO12_NC => in_page(4),
        _ => return None,
    })
}
