//! Experts on disk, behind a cache in RAM.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use ftgen::{DiskReport, HostStep, MemoryTensor, Model, Result};
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::host_cache::budget;
use ftgen_runtime::setup::Setup;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{every_feature, with_some_rests};
use tempfile::TempDir;

use super::*;

struct Packed {
    path: PathBuf,
    _folder: TempDir,
}

impl Packed {
    fn new(layers: &[LayerSpec]) -> Self {
        // The system's own temporary folder may be in RAM, and have no direct reads. A GPU host lacks this one.
        std::fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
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

    /// With so many experts of the first layer's size on the card, and in RAM.
    fn on(&self, card: &Card, backend: Backend, [slots, in_ram]: [usize; 2]) -> Experts {
        let (model, mut options) = (Model::open(&self.path).unwrap(), Options::default());
        (options.backend, options.slots, options.threads) = (backend, Some(slots), Some(2));
        options.host_bytes = Some(in_ram * model.layers()[0].bytes_per_expert);
        card.load(&model, &options)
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
    let (packed, card) = (Packed::new(&[small(8)]), Card::emulated("sm_121"));
    let too_little = packed.load(|options| options.host_bytes = Some(100)).err().unwrap().to_string();
    assert!(too_little.contains("they need 12.0 KiB"), "{too_little}");
    let choose = |model: &Model, backend| {
        let mut options = Options::default();
        (options.backend, options.slots, options.host_bytes) = (backend, Some(2), Some(20_000));
        Setup::choose_on(|_| Ok(card.device().clone()), model, &options, None)
    };
    let file = Model::open(&packed.path).unwrap();
    for (model, backend, cause) in
        [(&model(&[small(8)]), Backend::Cpu, "a file of 96.0 KiB"), (&file, Backend::Gpu, "all of them in RAM")]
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

/// A router that guesses the experts whose channels of `x` are largest.
fn set_router(experts: &mut Experts, layer: usize) {
    let count = experts.layers()[layer].experts;
    let weights = (0..count * 64).flat_map(|index| f32::from(index % 64 == index / 64).to_le_bytes());
    let tensor = MemoryTensor::new("layers.0.router.weight", "f32", &[count, 64], Vec::from_iter(weights));
    experts.set_router(layer, vec![tensor]).unwrap();
}

/// A token that routes to a pair of experts, and for which [`set_router`] guesses another pair or the same.
fn token(routed: usize, guessed: usize) -> Sample {
    let mut sample = Sample { ids: vec![routed as i32, routed as i32 + 1], ..Sample::new(&small(64), 1, 0) };
    sample.x[guessed..guessed + 2].fill(9.0);
    sample
}

#[test]
fn guesses_start_reads_early_while_they_are_right() {
    let packed = Packed::new(&vec![small(64); 2]);
    let (mut experts, mut whole) = (packed.with_slots(12), packed.load(|_| {}).unwrap());
    set_router(&mut experts, 1);
    // Attention lasts as long as so many reads.
    let mut phase = |passes: usize, miss: usize, attention: f64| {
        let before = disk(&mut experts);
        for (pass, layer) in (0..passes).flat_map(|pass| [(pass, 0), (pass, 1)]) {
            let sample = token(2 * pass % 64, (2 * pass + miss) % 64);
            let DiskReport { reads, reading_seconds, .. } = disk(&mut experts);
            std::thread::sleep(Duration::from_secs_f64(attention * reading_seconds / reads.max(1) as f64));
            let [got, expected] = [&mut experts, &mut whole].map(|experts| try_layer(experts, layer, &sample).unwrap());
            assert_same_bits(&got, &expected, "with guesses");
        }
        let after = disk(&mut experts);
        (after.reads - before.reads, after.early_reads - before.early_reads)
    };
    let (reads, early_reads) = phase(32, 0, 10.0);
    assert!(reads == 128 && early_reads > 48, "{early_reads} of {reads}");
    phase(64, 10, 10.0);
    assert_eq!(phase(32, 10, 10.0).1, 0);
    phase(64, 0, 10.0);
    assert!(phase(32, 0, 10.0).1 > 48);
}

/// As a container does, for this thread and those that it starts.
fn deny_io_uring() {
    let instruction =
        |code: u32, k: u32, skipped_if_false| libc::sock_filter { code: code as u16, jt: 0, jf: skipped_if_false, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_io_uring_setup as u32, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn reads_use_io_uring_and_threads_where_it_is_denied() {
    let uses_io_uring = || disk(&mut Packed::new(&[small(8)]).with_slots(2)).io_uring;
    // SAFETY: a null argument is refused, with this error only if the call is allowed.
    let is_allowed = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, 0) } < 0
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
    assert_eq!(uses_io_uring(), is_allowed);
    let denied = move || {
        deny_io_uring();
        assert!(!uses_io_uring());
        a_prompt_reads_each_missing_expert_once_and_leaves_those_used_most();
        a_damaged_expert_is_an_error_each_time_and_spoils_no_other();
        a_file_that_is_cut_short_while_in_use_is_an_error_and_no_signal();
    };
    std::thread::spawn(denied).join().unwrap();
}

#[test]
fn a_damaged_expert_that_is_only_guessed_is_no_error() {
    let packed = Packed::new(&[small(40)]);
    let file = File::options().write(true).open(&packed.path).unwrap();
    file.write_all_at(b"damage", file.metadata().unwrap().len() - 9000).unwrap();
    let mut experts = packed.with_slots(16);
    for _ in 0..3 {
        experts.prefetch(0, &[39, 39, -5, 40, 2]).unwrap();
        route(&mut experts, 0, &[2, 7]).unwrap();
    }
    experts.prefetch(0, &[39]).unwrap();
    assert!(route(&mut experts, 0, &[39]).unwrap_err().to_string().contains("checksum"));
}

const CACHED: [Backend; 2] = [Backend::Offload, Backend::Hybrid];

on_cards! {
    [cuda_emulated = "sm_90"]
    fn a_gpu_gives_the_same_bits_whatever_ram_holds(card: &Card) {
        let packed = Packed::new(&vec![small(64); 2]);
        for (backend, sizes) in CACHED.into_iter().flat_map(|backend| [(backend, [1, 1]), (backend, [20, 32])]) {
            let (mut bounded, mut whole) = (packed.on(card, backend, sizes), packed.on(card, Backend::Offload, [20, 128]));
            for (seed, tokens) in (0..).zip([1, 1, 9, 70, 1, 20]) {
                for layer in 0..2 {
                    let sample = Sample::new(&small(64), tokens, seed);
                    let before = disk(&mut bounded).reads;
                    let [got, expected] = [&mut bounded, &mut whole].map(|experts| try_layer(experts, layer, &sample).unwrap());
                    assert_same_bits(&got, &expected, &format!("{backend} with {sizes:?}, {tokens} tokens"));
                    assert!(disk(&mut bounded).reads - before <= BTreeSet::from_iter(&sample.ids).len() as u64);
                }
            }
            let report = bounded.report().unwrap();
            assert!(report.gpu.unwrap().total.fetched > 0 && report.disk.unwrap().slots == sizes[1]);
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn a_graph_reads_from_disk_and_ahead(card: &Card) {
        let packed = Packed::new(&vec![small(64); 2]);
        let mut cpu = packed.load(|_| {}).unwrap();
        for backend in CACHED {
            let mut experts = packed.on(card, backend, [8, 16]);
            set_router(&mut experts, 1);
            let (buffers, stream) = (StepBuffers::new(card.device(), 64, 2).unwrap(), card.device().stream().unwrap());
            let (step, raw) = (buffers.step(1, 2), stream.raw() as *mut _);
            // SAFETY: each replay is waited for.
            let capture = |layer| stream.capture(|| unsafe { experts.submit(layer, &step, raw).and_then(|()| experts.wait(raw)) });
            let graphs = [0, 1].map(capture).map(Result::unwrap);
            for (pass, layer) in (0..12).flat_map(|pass| [(pass, 0), (pass, 1)]) {
                let sample = token(4 * pass, 4 * pass);
                // SAFETY: as above.
                unsafe { buffers.send(&stream, &sample.step()).unwrap(); stream.replay(&graphs[layer]).unwrap() };
                stream.synchronize().unwrap();
                assert_same_bits(&buffers.y.read().unwrap(), &try_layer(&mut cpu, layer, &sample).unwrap(), backend.name());
                // In the place of attention.
                std::thread::sleep(Duration::from_millis(10));
            }
            assert!(disk(&mut experts).early_reads > 0, "{backend}");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn a_file_that_is_cut_short_under_a_gpu_is_an_error(card: &Card) {
        for (backend, tokens) in CACHED.into_iter().flat_map(|backend| [(backend, 4), (backend, 70)]) {
            let packed = Packed::new(&[small(64)]);
            let mut experts = packed.on(card, backend, [2, 2]);
            File::options().write(true).open(&packed.path).unwrap().set_len(100).unwrap();
            let message = try_layer(&mut experts, 0, &Sample::new(&small(64), tokens, 0)).unwrap_err().to_string();
            assert!(message.contains("truncated"), "{backend}, {tokens} tokens: {message}");
        }
    }
}
