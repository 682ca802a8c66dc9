//! One instance on several GPUs, and on one whose memory is the system's.

use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::setup::Setup;
use ftgen_testkit::gpu::Card;

use super::*;

fn load_on(cards: &[Card], layers: &[LayerSpec], options: &Options) -> ftgen::Result<Experts> {
    let model = model(layers);
    let setup = Setup::choose_on(|ordinal| Ok(cards[ordinal].device().clone()), &model, options, None)?;
    let bundle = cards[0].bundle(&setup.keys());
    Experts::load_for(setup, &model, &bundle, &|_| {})
}

/// Decodes with the CPU's bits, and runs a prompt.
fn assert_serves(experts: &mut Experts, layers: &[LayerSpec]) {
    let mut on_cpu = Options::default();
    (on_cpu.backend, on_cpu.reproducible) = (Backend::Cpu, true);
    let mut cpu = ftgen::load(&model(layers), &on_cpu).unwrap();
    for (seed, tokens) in (0..).zip([1, 1, 3, 70]) {
        for (number, layer) in layers.iter().enumerate() {
            let sample = Sample::new(layer, tokens, seed);
            let [got, expected] = [&mut *experts, &mut cpu].map(|experts| try_layer(experts, number, &sample).unwrap());
            assert_alike(&got, &expected, tokens, &format!("layer {number}, {tokens} tokens"));
        }
    }
}

fn share_layers(cards: &[Card; 2]) {
    let (layers, folder) = (vec![layer(); 3], tempfile::tempdir().unwrap());
    let mut options = Options::default();
    (options.devices, options.slots, options.threads) = (Some(vec![1, 0, 1]), Some(4), Some(2));
    for backend in [Backend::Gpu, Backend::Offload, Backend::Hybrid] {
        options.backend = backend;
        let mut experts = load_on(cards, &layers, &options).unwrap();
        assert_serves(&mut experts, &layers);
        let report = experts.report().unwrap();
        let (first, second) = (report.gpu.as_ref().unwrap(), &report.other_gpus[0]);
        assert_eq!([&first.device, &second.device], [1, 0].map(|card| &cards[card].device().info().name));
        assert_eq!(report.host_bytes as usize, 3 * layers[0].experts * experts.layers()[0].bytes_per_expert);
        if backend == Backend::Gpu {
            assert_eq!((first.slots.len(), second.slots.len()), (2, 1));
            continue;
        }
        assert_eq!((&first.slots, &second.slots, first.total.calls, second.total.calls), (&vec![4], &vec![4], 6, 3));
        assert_eq!(first.pinned_bytes + second.pinned_bytes, report.host_bytes as usize);
        assert_eq!(experts.statistics().unwrap().misses, first.total.missing + second.total.missing);
        // The next instance starts from this one's uses.
        experts.save_usage(options.usage.insert(folder.path().join("usage"))).unwrap();
    }
}

#[test]
fn two_cards_of_different_makes_share_the_layers() {
    share_layers(&[Card::emulated("sm_86"), Card::emulated("gfx1100")]);
}

#[test]
#[ignore = "needs a GPU"]
fn two_contexts_share_the_layers() {
    share_layers(&[Card::hardware(), Card::hardware_in_a_new_context()]);
}

#[test]
fn one_step_is_under_way_among_all_cards() {
    let (cards, layer) = ([Card::emulated("sm_86"), Card::emulated("sm_86")], layer());
    let mut options = Options::default();
    options.devices = Some(vec![0]);
    let error = load_on(&cards, &vec![layer.clone(); 2], &options).err().unwrap().to_string();
    assert!(error.contains("1 GPUs for 2 layers"), "{error}");

    options.devices = Some(vec![0, 1]);
    let mut experts = load_on(&cards, &vec![layer.clone(); 2], &options).unwrap();
    let buffers = StepBuffers::new(cards[1].device(), layer.hidden, 0).unwrap();
    // SAFETY: the buffers hold a step without routes, and freeing them waits for the card.
    unsafe {
        experts.submit(1, &buffers.step(1, 0), std::ptr::null_mut()).unwrap();
        assert!(
            try_layer(&mut experts, 0, &Sample::new(&layer, 1, 0)).unwrap_err().to_string().contains("not finished")
        );
        experts.wait(std::ptr::null_mut()).unwrap();
    }
    try_layer(&mut experts, 0, &Sample::new(&layer, 1, 0)).unwrap();
}

fn keep_one_copy(card: Card, in_place: Option<bool>) {
    let (layers, mut options) = (vec![layer(); 2], Options::default());
    (options.in_place, options.slots) = (in_place, Some(1));
    let mut experts = load_on(&[card], &layers, &options).unwrap();
    assert_serves(&mut experts, &layers);
    let report = experts.report().unwrap();
    let gpu = report.gpu.unwrap();
    assert_eq!((report.backend, gpu.cache_bytes, gpu.pinned_bytes as u64), (Backend::Gpu, 0, report.host_bytes));
}

#[test]
fn an_integrated_gpu_reads_the_hosts_copy() {
    keep_one_copy(Card::emulated("sm_121"), None);
}

#[test]
#[ignore = "needs a GPU"]
fn any_gpu_can_be_made_to_read_the_hosts_copy() {
    keep_one_copy(Card::hardware(), Some(true));
}
