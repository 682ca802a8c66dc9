//! Everything that compiled kernels and the runtime agree on: argument structs, constants and plans.
//!
//! Argument structs are defined once, in Rust, and printed into the kernels. Bundles outlive releases, so
//! `tests/bundles` fails when anything here changes.

pub mod ahead;
pub mod cpu;
pub mod decode;
pub mod prefill;
pub mod step;

use std::collections::BTreeMap;

/// An address as GPU kernels see it.
pub type DevicePtr = u64;

/// What a GPU kernel leaves in the fault word when it meets an expert id out of range.
pub const FAULT_BAD_ID: u32 = 1;

/// Defines constants, and `CONSTANTS`, which lists them for the template.
macro_rules! shared_constants {
    ($($(#[$meta:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$meta])* pub const $name: u32 = $value;)*
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}
use shared_constants;

/// A member of a [`KernelStruct`].
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub name: &'static str,
    /// Its type in C.
    pub c_type: &'static str,
    pub offset: usize,
}

/// A `repr(C)` struct that kernels read. Define one with [`kernel_struct!`](crate::kernel_struct).
pub trait KernelStruct: Copy {
    const NAME: &'static str;
    const MEMBERS: &'static [Member];

    /// The definition for CUDA and HIP, which checks its own size.
    fn c_definition() -> String {
        let members: String = Self::MEMBERS.iter().map(|m| format!("  {} {};\n", m.c_type, m.name)).collect();
        let (name, size) = (Self::NAME, size_of::<Self>());
        format!("struct {name} {{\n{members}}};\nstatic_assert(sizeof({name}) == {size}, \"the runtime's layout\");")
    }

    /// Byte offsets by member, for LLVM IR.
    fn offsets() -> BTreeMap<&'static str, usize> {
        Self::MEMBERS.iter().map(|member| (member.name, member.offset)).collect()
    }
}

/// Defines a [`KernelStruct`]. Each member gives its Rust type and, after `as`, its C type.
#[doc(hidden)]
#[macro_export]
macro_rules! kernel_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$member_meta:meta])* $member:ident: $type:ty as $c_type:literal),* $(,)?
    }) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        $visibility struct $name {
            $($(#[$member_meta])* pub $member: $type),*
        }

        impl $crate::abi::KernelStruct for $name {
            const NAME: &'static str = stringify!($name);
            const MEMBERS: &'static [$crate::abi::Member] = &[$($crate::abi::Member {
                name: stringify!($member),
                c_type: $c_type,
                offset: std::mem::offset_of!($name, $member),
            }),*];
        }
    };
}
