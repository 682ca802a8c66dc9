//! Every format on every tier.

use ftgen_runtime::reference::Sample;
use ftgen_testkit::layers::{assert_accurate, assert_same_bits, every_feature, every_format_mixed, mixed, records};
use rayon::prelude::*;

use super::twins::{self, Tiles};
use super::*;

/// How a tier's kernels are run.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Native,
    Twins,
}

/// Float layers too, since only they take the GEMM on some tiers.
fn layers() -> Vec<LayerSpec> {
    let floats = [mixed(["bf16", "fp8_block", "f16"]), mixed(["f32", "mxfp8", "bf16"])];
    [every_format_mixed(), every_feature(), floats.into()].concat()
}

/// Routes that give experts 1, 3, 9, 19 and 40 tokens: each path, with ragged groups.
fn uneven(layer: &LayerSpec) -> Sample {
    let mut sample = Sample::new(layer, 36, 1);
    sample.ids = [1, 3, 9, 19, 40].into_iter().zip(0..).flat_map(|(routes, id)| vec![id; routes]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut sample.ids);
    sample
}

/// Each layer is within its bound on every path, and has the bits of AVX2 where they are promised.
fn check(tier: Tier, way: Way, precision: Precision, layers: &[LayerSpec]) {
    let witness = Tier::available().into_iter().rev().find(|tier| !tier.is_portable()).unwrap_or(Tier::best());
    layers.par_iter().for_each(|layer| {
        let (records, sample, mut tiles) = (records(layer), uneven(layer), Tiles::new());
        let (step, own_key) = (sample.step(), key(layer, precision, tier));
        let kernels = match way {
            Way::Native => bundle(&own_key),
            Way::Twins => twins::bundle(&own_key, &Schedule::default(), &mut tiles),
        };
        let [fast, reproducible] = [false, true].map(|reproducible| {
            forward(&mut executor(&kernels, |options| options.reproducible = reproducible), &records, &step)
        });
        assert_accurate(&fast, &records, &step, precision, tier.name());
        if layer.matrices().any(|(_, matrix)| matrix.format.is_float()) {
            assert_accurate(&reproducible, &records, &step, precision, tier.name());
        } else {
            let mut witness = executor(&bundle(&key(layer, precision, witness)), |options| options.reproducible = true);
            let label = format!("{} on {tier}", layer.format_name());
            assert_same_bits(&reproducible, &forward(&mut witness, &records, &step), &label);
        }
    });
}

macro_rules! tiers {
    ($($name:ident: $tier:ident,)*) => {
        const TESTED: &[Tier] = &[$(Tier::$tier),*];
        $(#[test]
        fn $name() {
            let way = if Tier::$tier.check().is_ok() { Way::Native } else { Way::Twins };
            check(Tier::$tier, way, Precision::Fast, &layers());
            check(Tier::$tier, way, Precision::Precise, &every_feature()[..3]);
        })*
    };
}

tiers! {
    portable: Portable,
    avx2: Avx2,
    avx_vnni: AvxVnni,
    avx512: Avx512,
    avx512_vnni: Avx512Vnni,
    amx: Amx,
    portable_arm: PortableArm,
    neon: Neon,
    neon_i8mm: NeonI8mm,
}

#[test]
fn no_tier_is_left_out() {
    assert_eq!(TESTED, Tier::ALL);
}
