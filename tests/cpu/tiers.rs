//! Every format on every x86 tier.

use std::sync::Mutex;

use ftgen_runtime::cpu::kernels::Plan;
use ftgen_runtime::reference::{self, Accuracy};

use super::twins::{self, Tiles};
use super::*;

/// Routes that give experts 1, 3, 9, 19 and 40 tokens: each path, with ragged groups.
pub fn uneven(layer: &LayerSpec) -> Sample {
    let mut sample = Sample::new(layer, 36, 1);
    sample.ids = [1, 3, 9, 19, 40].into_iter().zip(0..).flat_map(|(routes, id)| vec![id; routes]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut sample.ids);
    ftgen_testkit::layers::with_some_rests(sample, layer.hidden)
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

/// The reference's output for [`uneven`], computed once for all tiers.
fn expected(records: &Records, step: &HostStep) -> Vec<f64> {
    static KNOWN: Mutex<Vec<(LayerSpec, Vec<f64>)>> = Mutex::new(Vec::new());
    let known = KNOWN.lock().unwrap().iter().find(|known| known.0 == records.spec).map(|known| known.1.clone());
    known.unwrap_or_else(|| {
        let y = reference::forward(records, step).unwrap();
        KNOWN.lock().unwrap().push((records.spec.clone(), y.clone()));
        y
    })
}

/// Each layer is within its bound on every path, and has the same bits as on other tiers where they are promised.
fn check(tier: Tier, precision: Precision, layers: &[LayerSpec]) {
    layers.par_iter().for_each(|layer| {
        let (records, sample, mut tiles) = (records(layer), uneven(layer), Tiles::new());
        let (step, kernels) = (sample.step(), kernels(&key(layer, precision, tier), &mut tiles));
        let run = |reproducible| {
            forward(&mut executor(&kernels, |options| options.reproducible = reproducible), &records, &step)
        };
        let (y, label) = (run(true), format!("{} on {tier} at {precision}", layer.format_name()));
        let has_gemm = kernels.units[0].plan::<Plan>().unwrap().paths.iter().any(|path| !path.reproducible);
        for y in has_gemm.then(|| run(false)).iter().chain([&y]) {
            let accuracy = Accuracy::of(y, &expected(&records, &step), layer.hidden);
            assert!(accuracy.meets(precision), "{label}: {accuracy:?}");
        }
        if !has_floats(layer) {
            assert_same_bits(&y, &promised(&records, &step, precision), &label);
        }
    });
}

macro_rules! tiers {
    ($($name:ident: $tier:ident,)*) => {
        const TESTED: &[Tier] = &[$(Tier::$tier),*];
        $(#[test]
        fn $name() {
            check(Tier::$tier, Precision::Fast, &usual_layers(Tier::$tier));
            check(Tier::$tier, Precision::Precise, &[precise_layer()]);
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
fn every_feature_is_precise_on_request() {
    check(Tier::best(), Precision::Precise, &every_feature());
}

#[test]
#[ignore = "takes minutes"]
fn every_layer_at_both_precisions() {
    for (&tier, &precision) in TESTED.iter().flat_map(|tier| Precision::USUAL.iter().map(move |kind| (tier, kind))) {
        check(tier, precision, &[format_layers(), every_feature()].concat());
    }
}

#[test]
#[ignore = "needs a processor with AMX"]
fn every_x86_tier_runs_on_its_own_instructions() {
    let tiers: Vec<_> = Tier::ALL.into_iter().filter(|tier| tier.arch() == Tier::Amx.arch()).collect();
    tiers.iter().for_each(|tier| tier.check().unwrap());
    tiers.into_par_iter().for_each(|tier| check(tier, Precision::Fast, &format_layers()));
}
