//! The instruction sets that CPU kernels are compiled for, and which of them this machine runs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, features, os};

/// An instruction set. Within an architecture, a later tier is preferred to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tier {
    /// Any x86-64 processor.
    Portable,
    Avx2,
    AvxVnni,
    Avx512,
    /// With VNNI, VBMI, BF16 and GFNI.
    Avx512Vnni,
    /// The above, with int8 and bf16 tiles.
    Amx,
    /// Any AArch64 processor.
    PortableArm,
    /// With the dot product.
    Neon,
    /// With int8 and bf16 matrix products too.
    NeonI8mm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

struct Row {
    name: &'static str,
    arch: Arch,
    /// The tier whose features this one adds to.
    extends: Option<Tier>,
    /// LLVM's name of the baseline processor, which also chooses its scheduling model.
    processor: &'static str,
    /// By LLVM's names.
    adds: &'static [&'static str],
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub const fn name(self) -> &'static str {
        ["x86-64", "AArch64"][self as usize]
    }
}

impl Tier {
    pub const ALL: [Self; 9] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Amx,
        Self::PortableArm,
        Self::Neon,
        Self::NeonI8mm,
    ];

    const fn row(self) -> Row {
        const V3: &[&str] = &["avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"];
        const V4: &[&str] = &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"];
        const VNNI: &[&str] = &["avx512vnni", "avx512vbmi", "avx512bf16", "gfni"];
        let (name, extends, processor, adds): (_, _, _, &[_]) = match self {
            Self::Portable => ("portable", None, "x86-64", &[]),
            Self::Avx2 => ("avx2", Some(Self::Portable), "x86-64-v3", V3),
            Self::AvxVnni => ("avx_vnni", Some(Self::Avx2), "x86-64-v3", &["avxvnni"]),
            Self::Avx512 => ("avx512", Some(Self::Avx2), "x86-64-v4", V4),
            Self::Avx512Vnni => ("avx512_vnni", Some(Self::Avx512), "x86-64-v4", VNNI),
            Self::Amx => ("amx", Some(Self::Avx512Vnni), "x86-64-v4", &["amx-tile", "amx-int8", "amx-bf16"]),
            Self::PortableArm => ("portable_arm", None, "generic", &["neon"]),
            Self::Neon => ("neon", Some(Self::PortableArm), "generic", &["dotprod"]),
            Self::NeonI8mm => ("neon_i8mm", Some(Self::Neon), "generic", &["i8mm", "bf16"]),
        };
        let arch = match extends {
            Some(base) => base.row().arch,
            None if matches!(self, Self::Portable) => Arch::X86_64,
            None => Arch::Aarch64,
        };
        Row { name, arch, extends, processor, adds }
    }

    pub const fn name(self) -> &'static str {
        self.row().name
    }

    #[doc(hidden)]
    pub const fn arch(self) -> Arch {
        self.row().arch
    }

    #[doc(hidden)]
    pub const fn is_portable(self) -> bool {
        self.row().extends.is_none()
    }

    #[doc(hidden)]
    pub const fn triple(self) -> &'static str {
        ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"][self.arch() as usize]
    }

    #[doc(hidden)]
    pub const fn processor(self) -> &'static str {
        self.row().processor
    }

    /// LLVM's feature string.
    #[doc(hidden)]
    pub fn features(self) -> String {
        self.needs().map(|feature| format!("+{feature}")).collect::<Vec<_>>().join(",")
    }

    fn needs(self) -> impl Iterator<Item = &'static str> {
        std::iter::successors(Some(self), |tier| tier.row().extends).flat_map(|tier| tier.row().adds).copied()
    }

    /// Whether this machine runs the tier, or why not. For AMX this asks the OS for permission.
    pub fn check(self) -> std::result::Result<(), String> {
        Machine::THIS.check(self)
    }

    /// The tiers that this machine runs, best first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().rev().filter(|tier| tier.check().is_ok()).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Parses a name, with `portable` meaning this machine's portable tier.
    #[doc(hidden)]
    pub fn from_user(name: &str) -> Result<Self> {
        Ok(name.parse::<Self>()?.on(Arch::HOST))
    }

    fn on(self, arch: Arch) -> Self {
        if self == Self::Portable && arch == Arch::Aarch64 { Self::PortableArm } else { self }
    }

    /// The `wanted` tier or else the best that is `offered` and runs here, with the reason for each fallback.
    #[doc(hidden)]
    pub fn choose(wanted: Option<Self>, offered: impl Fn(Self) -> bool) -> Result<(Self, Vec<String>)> {
        Machine::THIS.choose(wanted, offered)
    }
}

/// What a processor and its OS offer. Tests describe others than this one.
pub struct Machine {
    pub arch: Arch,
    pub has: fn(&str) -> bool,
    pub permit_tiles: fn() -> std::result::Result<(), String>,
}

impl Machine {
    const THIS: Self = Self { arch: Arch::HOST, has: features::has, permit_tiles: os::process::permit_tiles };

    fn lacks(&self, tier: Tier) -> Vec<&'static str> {
        tier.needs().filter(|feature| !(self.has)(feature)).collect()
    }

    pub fn check(&self, tier: Tier) -> std::result::Result<(), String> {
        if tier.arch() != self.arch {
            return Err(format!("it is for {}, and this processor is {}", tier.arch().name(), self.arch.name()));
        }
        let lacking = self.lacks(tier);
        if !lacking.is_empty() {
            return Err(format!("this processor or its OS lacks {}", lacking.join(", ")));
        }
        if tier == Tier::Amx { (self.permit_tiles)() } else { Ok(()) }
    }

    pub fn choose(&self, wanted: Option<Tier>, offered: impl Fn(Tier) -> bool) -> Result<(Tier, Vec<String>)> {
        let usable = |tier: Tier| match self.check(tier) {
            Ok(()) if !offered(tier) => {
                Err(format!("the bundle has no kernels for it; see `ftgen build --cpu {tier}`"))
            }
            verdict => verdict,
        };
        if let Some(tier) = wanted.map(|tier| tier.on(self.arch)) {
            usable(tier).map_err(|reason| Error::Unavailable(format!("the {tier} tier cannot be used: {reason}")))?;
            return Ok((tier, Vec::new()));
        }
        let mut reasons = Vec::new();
        // A tier that the processor lacks is no fallback: nothing could be done about it.
        for tier in Tier::ALL.into_iter().rev().filter(|tier| tier.arch() == self.arch && self.lacks(*tier).is_empty())
        {
            match usable(tier) {
                Ok(()) => return Ok((tier, reasons)),
                Err(reason) => reasons.push(format!("{tier} is not used: {reason}")),
            }
        }
        Err(Error::Unavailable(format!("no CPU kernels run on this machine: {}", reasons.join("; "))))
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Ignores case, `-` and `_`.
impl FromStr for Tier {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|tier| plain(tier.name()) == plain(name)).ok_or_else(|| {
            Error::Input(format!("unknown CPU tier {name:?}; the tiers are {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}
