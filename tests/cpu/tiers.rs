//! Every format on every x86 tier.

use ftgen_runtime::cpu::kernels::Plan;

use super::twins::{self, Tiles};
use super::*;

/// Routes that give experts 1, 3, 9, 19 and 40 tokens: each path, with ragged groups.
pub fn uneven(layer: &LayerSpec) -> Sample {
    let mut sample = Sample::new(layer, 36, 1);
    sample.ids = [1, 3, 9, 19, 40].into_iter().zip(0..).flat_map(|(routes, id)| vec![id; routes]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut sample.ids);
    sample
}

/// The bits that every tier must give: those of the plainest that is quick.
pub fn promised(records: &Records, step: &HostStep, precision: Precision) -> Vec<f32> {
    let witness = Tier::available().into_iter().rev().find(|tier| !tier.is_portable()).unwrap_or(Tier::best());
    let kernels = bundle(&key(&records.spec, precision, witness));
    forward(&mut executor(&kernels, |options| options.reproducible = true), records, step)
}

/// The tier's own instructions where this machine has them, and otherwise their twins.
pub fn kernels(key: &Key, tiles: &mut Tiles) -> Bundle {
    let runs = key.target.parse::<Tier>().unwrap().check().is_ok();
    if runs { bundle(key) } else { twins::bundle(key, &Schedule::default(), tiles) }
}

/// Each layer is within its bound on every path, and has the same bits as on other tiers where they are promised.
fn check(tier: Tier, precision: Precision, layers: &[LayerSpec]) {
    layers.par_iter().for_each(|layer| {
        let (records, sample, mut tiles) = (records(layer), uneven(layer), Tiles::new());
        let (step, kernels) = (sample.step(), kernels(&key(layer, precision, tier), &mut tiles));
        let run = |reproducible| {
            forward(&mut executor(&kernels, |options| options.reproducible = reproducible), &records, &step)
        };
        let has_gemm = kernels.units[0].plan::<Plan>().unwrap().paths.len() > 1;
        if has_gemm {
            assert_accurate(&run(false), &records, &step, precision, &format!("the GEMM of {tier}"));
        }
        let y = run(true);
        if has_floats(layer) || tier == Tier::best() {
            assert_accurate(&y, &records, &step, precision, tier.name());
        }
        if !has_floats(layer) {
            assert_same_bits(&y, &promised(&records, &step, precision), &format!("{} on {tier}", layer.format_name()));
        }
    });
}

macro_rules! tiers {
    ($($name:ident: $tier:ident,)*) => {
        const TESTED: &[Tier] = &[$(Tier::$tier),*];
        $(#[test]
        fn $name() {
            check(Tier::$tier, Precision::Fast, &[format_layers(), every_feature()].concat());
            check(Tier::$tier, Precision::Precise, &[mixed(["q2_k", "int4_asym", "iq4_nl"])]);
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
}

#[test]
fn no_tier_is_left_out() {
    assert_eq!([TESTED, super::arm::TESTED].concat(), Tier::ALL);
}

#[test]
fn every_layer_is_precise_on_request() {
    check(Tier::best(), Precision::Precise, &[format_layers(), every_feature()].concat());
}

#[test]
#[ignore = "needs a processor with AMX"]
fn every_x86_tier_runs_on_its_own_instructions() {
    let tiers: Vec<_> = Tier::ALL.into_iter().filter(|tier| tier.arch() == Tier::Amx.arch()).collect();
    tiers.iter().for_each(|tier| tier.check().unwrap());
    tiers.into_par_iter().for_each(|tier| check(tier, Precision::Fast, &format_layers()));
}
