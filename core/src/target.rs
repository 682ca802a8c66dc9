//! The GPU architectures that kernels are generated for.

use crate::abi::prefill::Operand::{self, Bf16, E4m3};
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

/// The instructions that multiply matrices, as the generator tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatrixUnit {
    /// Whatever the source finds when it is compiled, with the smallest tiles.
    Basic,
    /// A warp's `mma.sync` on bf16, fed by asynchronous copies.
    Warp,
    /// Four warps' `wgmma`, with registers handed from warp to warp.
    Warpgroup,
}

/// What the generator and the runtime know of an architecture.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// The row holds from this compute capability up to the next row's.
    from_sm: u32,
    /// The shared memory that a block may have.
    pub shared_bytes: usize,
    /// The multiprocessors of a data-centre card, whose memory is fast enough to need deep rings of copies.
    pub data_centre: Option<usize>,
    pub matrix_unit: MatrixUnit,
    /// The narrowest that those instructions multiply at a gain.
    pub operand: Operand,
    /// A kernel can start while the one before it ends.
    pub overlaps_launches: bool,
    /// Follows the architecture's name where the matrix unit exists only in such a variant.
    pub variant: &'static str,
}

const fn row(
    from_sm: u32,
    shared_kib: usize,
    data_centre: Option<usize>,
    matrix_unit: MatrixUnit,
    operand: Operand,
    overlaps_launches: bool,
    variant: &'static str,
) -> Row {
    Row { from_sm, shared_bytes: shared_kib << 10, data_centre, matrix_unit, operand, overlaps_launches, variant }
}

#[rustfmt::skip]
const ROWS: &[Row] = &[
    row(0,    64, None,      MatrixUnit::Basic,     Bf16, false, ""),  // Turing, AMD and the generic targets
    row(80,  163, Some(108), MatrixUnit::Warp,      Bf16, false, ""),  // A100
    row(86,   99, None,      MatrixUnit::Warp,      Bf16, false, ""),  // RTX 30
    row(87,  163, None,      MatrixUnit::Warp,      Bf16, false, ""),  // Orin
    row(88,   99, None,      MatrixUnit::Warp,      Bf16, false, ""),
    row(89,   99, None,      MatrixUnit::Warp,      E4m3, false, ""),  // RTX 40
    row(90,  227, Some(132), MatrixUnit::Warpgroup, E4m3, true,  "a"), // H100
    row(100, 227, Some(148), MatrixUnit::Warp,      Bf16, true,  ""),  // B200, whose mma.sync widens FP8
    row(110, 227, None,      MatrixUnit::Warp,      Bf16, true,  ""),  // Thor
    row(120,  99, None,      MatrixUnit::Warp,      E4m3, true,  ""),  // RTX 50, and whatever comes later
];

/// Beginnings of card names, in lower case and without their maker's words. Workstation cards of other generations
/// share some of these numbers, and run from the generic source.
#[rustfmt::skip]
const CARDS: &[(&[&str], &str)] = &[
    (&["t4", "rtx20", "gtx16", "titanrtx"], "sm_75"),
    (&["a100", "a800", "a30"], "sm_80"),
    (&["rtx2000ada", "rtx4000ada", "rtx4500ada", "rtx5000ada", "rtx6000ada", "rtx40", "l4", "l20"], "sm_89"),
    (&["rtx30", "rtxa", "a10", "a40", "a6000"], "sm_86"),
    (&["orin"], "sm_87"),
    (&["h100", "h200", "h800", "h20", "gh200"], "sm_90"),
    (&["b100", "b200", "gb200"], "sm_100"),
    (&["b300", "gb300"], "sm_103"),
    (&["thor"], "sm_110"),
    (&["rtx50", "rtxpro"], "sm_120"),
    (&["gb10", "dgxspark"], "sm_121"),
    (&["mi210", "mi250"], "gfx90a"),
    (&["mi300", "mi325"], "gfx942"),
    (&["mi350", "mi355"], "gfx950"),
    (&["rx7900", "w7900"], "gfx1100"),
    (&["rx7800", "rx7700"], "gfx1101"),
    (&["strixhalo", "8060s"], "gfx1151"),
    (&["rx9060"], "gfx1200"),
    (&["rx9070", "r9700"], "gfx1201"),
];

impl Target {
    /// Like [`Target::parse`], but it also takes a compute capability such as `8.9`, and a card such as `RTX 4090`.
    pub fn from_user(text: &str) -> Result<Self> {
        const MAKERS: [&str; 8] = ["nvidia", "geforce", "tesla", "jetson", "agx", "amd", "radeon", "instinct"];
        let lower = text.trim().to_ascii_lowercase();
        let words = lower.split([' ', '-', '_', '.']).filter(|word| !MAKERS.contains(word));
        let plain: String = words.collect();
        let digits = plain.strip_prefix("sm").unwrap_or(&plain);
        if (2..=3).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Self::parse(&format!("sm_{digits}"));
        }
        let card =
            if plain.len() >= 4 && plain.starts_with(['2', '3', '4', '5']) { format!("rtx{plain}") } else { plain };
        // The longest beginning wins, so that an RTX 2000 Ada is not taken for an RTX 2080.
        let known = CARDS.iter().flat_map(|(starts, name)| starts.iter().map(move |start| (*start, *name)));
        let found = known.filter(|(start, _)| card.starts_with(start)).max_by_key(|(start, _)| start.len());
        Self::parse(found.map_or(&lower, |(_, name)| name))
    }

    pub fn row(&self) -> &'static Row {
        ROWS.iter().rfind(|row| row.from_sm <= self.sm).expect("the first row starts at 0")
    }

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
                 gfx942 or gfx1100), a compute capability such as 8.9, a card such as RTX 4090, cuda or hip"
            ))),
        }
    }

    pub fn is_generic(&self) -> bool {
        self.name == self.vendor.generic()
    }
}
