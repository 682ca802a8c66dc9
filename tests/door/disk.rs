//! Experts on disk, behind a cache in RAM.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ftgen::{DiskReport, HostStep, Model, Result};
use ftgen_runtime::host_cache::budget;
use ftgen_runtime::setup::Setup;
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::{every_feature, with_some_rests};
use tempfile::TempDir;

use super::*;

struct Packed {
    path: PathBuf,
    _folder: TempDir,
}

impl Packed {
    fn new(layers: &[LayerSpec]) -> Self {
        // The system's own temporary folder may be in RAM, and have no direct reads.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("experts é.ftgen");
        model(layers).checkpoint.write_packed(&path, &|_| {}).unwrap();
        Self { path, _folder: folder }
    }

    fn load(&self, change: impl FnOnce(&mut Options)) -> Result<Experts> {
        let mut options = Options::default();
        options.backend = Backend::Cpu;
        change(&mut options);
        ftgen::load(&Model::open(&self.path)?, &options)
    }

    /// With RAM for so many experts of the first layer's size.
    fn with_slots(&self, slots: usize) -> Experts {
        let bytes = Model::open(&self.path).unwrap().layers()[0].bytes_per_expert;
        self.load(|options| options.host_bytes = Some(slots * bytes)).unwrap()
    }
}

fn small(experts: usize) -> LayerSpec {
    LayerSpec::uniform("q4_0", [64, 64, experts, 2]).unwrap()
}

/// A token for each of these experts.
fn route(experts: &mut Experts, layer: usize, ids: &[i32]) -> Result<Vec<f32>> {
    let (x, weights) = (vec![1.0; 64 * ids.len()], vec![1.0; ids.len()]);
    let mut y = x.clone();
    experts.forward(layer, &HostStep { x: &x, ids, weights: &weights }, &mut y).map(|()| y)
}

fn disk(experts: &mut Experts) -> DiskReport {
    experts.report().unwrap().disk.unwrap()
}

#[test]
fn the_bits_do_not_depend_on_the_budget() {
    let permuted = every_feature().into_iter().find(|layer| layer.up.permuted).unwrap();
    let layers = [layer(), uniform("bf16"), permuted, layer()];
    let packed = Packed::new(&layers);
    for owned in [None, Some(1..4)] {
        let load = |budget| packed.load(|options| (options.host_bytes, options.experts) = (budget, owned.clone()));
        let mut whole = load(None).unwrap();
        let all = whole.report().unwrap().host_bytes as usize;
        let least: usize = whole.layers()[..3].iter().map(|layer| layer.bytes_per_expert).sum();
        assert!(load(Some(all)).unwrap().report().unwrap().disk.is_none());
        for budget in [least, all / 2, all - 1] {
            let mut bounded = load(Some(budget)).unwrap();
            for (seed, tokens) in (0..).zip([1, 1, 5, 70, 0, 1]) {
                for (number, layer) in layers.iter().enumerate() {
                    let mut sample = with_some_rests(Sample::new(layer, tokens, seed), layer.hidden);
                    sample.ids.iter_mut().skip(2).step_by(7).for_each(|id| *id = -1);
                    let [got, expected] = [&mut bounded, &mut whole].map(|experts| {
                        let mut y = vec![f32::NAN; sample.x.len()];
                        experts.forward(number, &sample.step(), &mut y).map(|()| y).unwrap()
                    });
                    assert_same_bits(&got, &expected, &format!("layer {number}, {tokens} tokens, {budget} bytes"));
                }
            }
            assert!(bounded.report().unwrap().host_bytes <= budget as u64 && disk(&mut bounded).reads > 0);
        }
    }
}

#[test]
fn a_prompt_reads_each_missing_expert_once_and_leaves_those_used_most() {
    let mut experts = Packed::new(&vec![small(64); 4]).with_slots(64);
    let decode = |experts: &mut Experts| {
        for (expert, layer) in (0..8).flat_map(|expert| (0..4).map(move |layer| (expert, layer))) {
            route(experts, layer, &[expert]).unwrap();
        }
    };
    decode(&mut experts);
    let prompt: Vec<_> = (0..640).map(|token| token % 64).collect();
    (0..4).for_each(|layer| drop(route(&mut experts, layer, &prompt).unwrap()));
    assert_eq!(disk(&mut experts).reads, 4 * 64);
    decode(&mut experts);
    assert_eq!((disk(&mut experts).reads, disk(&mut experts).hits), (4 * 64, 2 * 4 * 8));
}

#[test]
fn a_damaged_expert_is_an_error_each_time_and_spoils_no_other() {
    let packed = Packed::new(&[small(40)]);
    let (all, intact): (Vec<_>, Vec<_>) = ((0..40).collect(), (0..40).filter(|&id| id != 3).collect());
    let expected = route(&mut packed.load(|_| {}).unwrap(), 0, &intact).unwrap();
    let file = File::options().write(true).open(&packed.path).unwrap();
    let record_bytes = Model::open(&packed.path).unwrap().layers()[0].bytes_per_expert as u64;
    file.write_all_at(b"damage", file.metadata().unwrap().len() - 37 * record_bytes + 100).unwrap();
    for slots in [1, 20] {
        let mut experts = packed.with_slots(slots);
        for _ in 0..2 {
            let message = route(&mut experts, 0, &all).unwrap_err().to_string();
            assert!(message.contains("expert 3 of layer 0") && message.contains("checksum"), "{message}");
            assert_same_bits(&route(&mut experts, 0, &intact).unwrap(), &expected, "after an error");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_while_in_use_is_an_error_and_no_signal() {
    let packed = Packed::new(&[small(8)]);
    let mut experts = packed.with_slots(2);
    route(&mut experts, 0, &[0]).unwrap();
    File::options().write(true).open(&packed.path).unwrap().set_len(100).unwrap();
    assert!(route(&mut experts, 0, &[0, 7]).unwrap_err().to_string().contains("truncated"));
}

/// No disk answers a thousand reads in no time at all.
#[test]
fn a_read_that_misses_its_deadline_ends_the_instance() {
    let mut experts =
        Packed::new(&[small(8)]).load(|options| (options.host_bytes, options.deadline_ms) = (Some(20_000), 0)).unwrap();
    let late = (0..1000).find_map(|step| route(&mut experts, 0, &[step % 8]).err()).unwrap();
    for error in [late, route(&mut experts, 0, &[0]).unwrap_err()] {
        assert!(error.to_string().contains("the disk did not deliver"), "{error}");
    }
}

#[test]
fn a_budget_that_cannot_be_kept_is_refused_by_its_cause() {
    let (packed, card) = (Packed::new(&[small(8)]), Card::emulated("sm_90"));
    let too_little = packed.load(|options| options.host_bytes = Some(100)).err().unwrap().to_string();
    assert!(too_little.contains("they need 12.0 KiB"), "{too_little}");
    let choose = |model: &Model, backend| {
        let mut options = Options::default();
        (options.backend, options.slots, options.host_bytes) = (backend, Some(2), Some(20_000));
        Setup::choose_on(|| Ok(card.device().clone()), model, &options, None)
    };
    let file = Model::open(&packed.path).unwrap();
    for (model, backend, cause) in
        [(&model(&[small(8)]), Backend::Cpu, "a file of 96.0 KiB"), (&file, Backend::Hybrid, "every expert in RAM")]
    {
        let message = choose(model, backend).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let chosen = choose(&file, Backend::Auto).unwrap();
    assert!(chosen.decided.backend == Backend::Cpu && chosen.fallbacks[0].contains("no GPU is used"));
}

#[test]
fn a_model_that_does_not_fit_takes_most_of_what_is_available() {
    let mut options = Options::default();
    assert_eq!(
        [None, Some(1000), Some(800)].map(|available| budget(1000, &options, available)),
        [None, None, Some(600)]
    );
    options.rank = Some((1, 2));
    assert_eq!(budget(1000, &options, Some(800)), Some(300));
}
