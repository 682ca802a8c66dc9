//! The registers that belong to a thread's owner, and that kernels depend on or change.

use std::arch::asm;
use std::marker::PhantomData;

/// Gives this thread the default floating-point modes, and puts back what it found when it is dropped.
///
/// An engine may flush subnormals, which would change the kernels' bits. It may also configure its AMX tiles once for
/// each thread, as ggml does, and would fault on the released tiles that a kernel leaves.
pub struct SavedRegisters {
    floating_point: FloatingPoint,
    tiles: Option<TileConfiguration>,
    /// It must be dropped on the thread that made it.
    _thread: PhantomData<*const ()>,
}

impl SavedRegisters {
    /// # Safety
    ///
    /// `tiles` is set only if the processor has AMX.
    pub unsafe fn save(tiles: bool) -> Self {
        let floating_point = FloatingPoint::read();
        if floating_point.modes() != FloatingPoint::DEFAULT {
            FloatingPoint::DEFAULT.write();
        }
        // SAFETY: the processor has the instruction.
        let tiles = if tiles { unsafe { TileConfiguration::read() } } else { None };
        Self { floating_point, tiles, _thread: PhantomData }
    }
}

impl Drop for SavedRegisters {
    fn drop(&mut self) {
        if let Some(tiles) = &self.tiles {
            tiles.write();
        }
        // Reading is cheap, and writing drains the pipeline.
        if FloatingPoint::read() != self.floating_point {
            self.floating_point.write();
        }
    }
}

/// MXCSR: the modes, above six exception flags.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, PartialEq)]
struct FloatingPoint(u32);

#[cfg(target_arch = "x86_64")]
impl FloatingPoint {
    const DEFAULT: Self = Self(0x1f80);

    fn modes(self) -> Self {
        Self(self.0 & !0x3f)
    }

    fn read() -> Self {
        let mut word = 0;
        // SAFETY: it stores four bytes in `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        Self(word)
    }

    fn write(self) {
        // SAFETY: the value is the default, or the one that the thread's owner runs with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, PartialEq)]
struct FloatingPoint {
    control: u64,
    status: u64,
}

#[cfg(target_arch = "aarch64")]
impl FloatingPoint {
    const DEFAULT: Self = Self { control: 0, status: 0 };

    fn modes(self) -> Self {
        Self { status: 0, ..self }
    }

    fn read() -> Self {
        let (control, status);
        // SAFETY: it only reads two registers.
        unsafe { asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) control, out(reg) status, options(nostack)) };
        Self { control, status }
    }

    fn write(self) {
        // SAFETY: the values are the defaults, or those that the thread's owner runs with.
        unsafe { asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) self.control, in(reg) self.status, options(nostack)) };
    }
}

/// The tiles' shapes. Their contents do not outlive a call in any calling convention.
#[cfg(target_arch = "x86_64")]
#[repr(align(64))]
struct TileConfiguration([u8; 64]);

#[cfg(target_arch = "x86_64")]
impl TileConfiguration {
    /// `None` if the tiles are not in use. The processor must have AMX.
    unsafe fn read() -> Option<Self> {
        let mut found = Self([0; 64]);
        // SAFETY: the processor has the instruction, which stores 64 bytes.
        unsafe { asm!("sttilecfg [{}]", in(reg) found.0.as_mut_ptr(), options(nostack, preserves_flags)) };
        let palette = found.0[0];
        (palette != 0).then_some(found)
    }

    fn write(&self) {
        // SAFETY: this thread had this very configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) self.0.as_ptr(), options(nostack, preserves_flags)) };
    }
}

#[cfg(target_arch = "aarch64")]
struct TileConfiguration;

#[cfg(target_arch = "aarch64")]
impl TileConfiguration {
    unsafe fn read() -> Option<Self> {
        None
    }

    fn write(&self) {}
}
