//! The GPU architectures that kernels are generated for.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    /// The name of the target whose source suits every card of this vendor.
    pub fn generic(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }
}

/// `sm_90`, `gfx942`, or the generic `cuda` or `hip`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Target {
    pub vendor: Vendor,
    pub name: String,
    /// NVIDIA's compute capability times ten; 0 for `cuda` and for AMD.
    pub sm: u32,
    /// AMD's major generation, 9 (CDNA) to 12; 0 for `hip` and for NVIDIA.
    pub gfx: u32,
}

impl Target {
    pub fn parse(name: &str) -> Result<Self> {
        let target = |vendor, sm, gfx| Ok(Self { vendor, name: name.to_owned(), sm, gfx });
        let number = |digits: &str| digits.parse::<u32>().ok().filter(|number| number.to_string() == digits);
        let sm = name.strip_prefix("sm_").and_then(number);
        // The last two characters are the minor version and the stepping, in hexadecimal.
        let gfx = name
            .strip_prefix("gfx")
            .filter(|rest| rest.len() > 2 && rest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
            .and_then(|rest| number(&rest[..rest.len() - 2]));
        match (name, sm, gfx) {
            ("cuda", ..) => target(Vendor::Cuda, 0, 0),
            ("hip", ..) => target(Vendor::Hip, 0, 0),
            (_, Some(sm @ 75..=999), _) => target(Vendor::Cuda, sm, 0),
            (_, _, Some(gfx @ 9..=12)) => target(Vendor::Hip, 0, gfx),
            _ => Err(Error::Input(format!(
                "unknown GPU architecture {name:?}: expected sm_75 or later (such as sm_90), gfx9 to gfx12 (such as \
                 gfx942 or gfx1100), cuda or hip"
            ))),
        }
    }

    pub fn is_generic(&self) -> bool {
        self.name == self.vendor.generic()
    }
}
