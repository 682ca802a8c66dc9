//! Recording routes, on every backend.

use std::path::Path;

use ftgen::{Backend, DeviceArray, Dtype, MemoryTensor, Options, Step};
use ftgen_runtime::reference::Sample;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::model;
use safetensors::SafeTensors;

use crate::rig::{BACKENDS, Engine, assert_refused, small_layer};

fn tracing(backend: Backend, path: &Path) -> Options {
    let mut options = Options::default();
    (options.backend, options.slots, options.trace) = (backend, Some(5), Some(path.into()));
    options
}

fn read(path: &Path) -> (Vec<usize>, Vec<i32>) {
    read_tensor(path, "ids")
}

fn read_tensor(path: &Path, name: &str) -> (Vec<usize>, Vec<i32>) {
    let file = std::fs::read(path).unwrap();
    let ids = SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    (ids.shape().into(), ids.data().as_chunks().0.iter().map(|&id| i16::from_le_bytes(id).into()).collect())
}

#[test]
fn each_pass_through_the_layers_is_in_the_file_at_once() {
    let (folder, layer) = (tempfile::tempdir().unwrap(), small_layer());
    let path = folder.path().join("trace");
    let mut experts = ftgen::load(&model(&vec![layer.clone(); 2]), &tracing(Backend::Cpu, &path)).unwrap();
    let mut step = |number, top_k: usize, ids: &[i32]| {
        let (x, weights) = (vec![1.0; ids.len() / top_k * layer.hidden], vec![1.0; ids.len()]);
        experts.forward(number, &ftgen::HostStep { x: &x, ids, weights: &weights }, &mut x.clone()).unwrap();
    };
    // A warm-up, then a prompt whose last layer has only its last token, and fewer routes.
    (0..2).for_each(|number| step(number, 5, &[0, 1, 2, 3, 4]));
    assert_eq!(read(&path).0, [0, 2, 4]);
    step(0, 4, &[0, 1, 2, 3, 4, 5, -1, 7]);
    step(1, 2, &[6, 5]);
    let prompt = [[0, 1, 2, 3], [-1; 4], [4, 5, -1, 7], [6, 5, -1, -1]].concat();
    assert_eq!(read(&path), (vec![2, 2, 4], prompt.clone()));
    step(0, 4, &[3; 4]);
    drop(experts);
    assert_eq!(read(&path), (vec![3, 2, 4], [prompt, vec![3; 4], vec![-1; 4]].concat()));
}

#[test]
fn a_trace_replaces_only_another_trace() {
    let (folder, layers) = (tempfile::tempdir().unwrap(), model(&[small_layer()]));
    let path = folder.path().join("trace");
    let load = |path: &Path| ftgen::load(&layers, &tracing(Backend::Cpu, path)).map(drop);
    load(&path).and_then(|()| load(&path)).unwrap();
    std::fs::write(&path, "weights").unwrap();
    assert_refused(load(&path), "is no trace");
    assert_eq!(std::fs::read(&path).unwrap(), b"weights");
    assert_refused(load(Path::new("/dev/null")), "not a regular file");
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn routes_are_recorded_from_a_gpu_but_not_from_a_graph(card: &Card) {
        let (folder, layer) = (tempfile::tempdir().unwrap(), small_layer());
        let (path, sample) = (folder.path().join("trace"), Sample::new(&layer, 3, 1));
        for backend in BACKENDS {
            let mut experts = card.load(&model(std::slice::from_ref(&layer)), &tracing(backend, &path));
            let engine = Engine::new(card, &layer, 3);
            let apart = sample.ids.chunks(4).flat_map(|ids| ids.iter().map(|&id| i64::from(id)).chain([99]));
            let ids = card.device().upload(&apart.collect::<Vec<_>>()).unwrap();
            let mut step = Step::from(engine.step);
            (step.ids, step.ids_stride) = (DeviceArray { address: ids.ptr(), dtype: Dtype::I64 }, 5);
            engine.load(&sample);
            let stream = engine.stream.raw() as *mut _;
            // SAFETY: the arrays outlive the wait below.
            let mut enqueue = || unsafe { experts.start(0, &step, stream).and_then(|()| experts.wait(stream)) };
            enqueue().unwrap();
            engine.stream.synchronize().unwrap();
            assert_refused(engine.stream.capture(enqueue).map(drop), "without graphs");
            assert_eq!(read(&path), (vec![3, 1, 4], sample.ids.clone()), "{backend}");
        }
    }
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn guesses_are_recorded_from_when_there_is_a_router(card: &Card) {
        let (folder, layer) = (tempfile::tempdir().unwrap(), small_layer());
        let path = folder.path().join("trace");
        // Expert e's logit is channel e of the input.
        let weights = Vec::from_iter((0..12 * 64).flat_map(|index| f32::from(index % 64 == index / 64).to_le_bytes()));
        for backend in [Backend::Cpu, Backend::Hybrid] {
            let (mut experts, mut expected) = (card.load(&model(&vec![layer.clone(); 2]), &tracing(backend, &path)), vec![]);
            for pass in 0..12 {
                if pass == 2 {
                    experts.set_router(1, vec![MemoryTensor::new("blk.7.ffn_gate_inp.weight", "f32", &[12, 64], weights.clone())]).unwrap();
                }
                let sample = Sample::new(&layer, 1, pass);
                (0..2).for_each(|number| experts.forward(number, &sample.step(), &mut sample.x.clone()).unwrap());
                let mut order = Vec::from_iter(0..12);
                order.sort_by(|&a, &b| sample.x[b as usize].total_cmp(&sample.x[a as usize]));
                expected.extend([-1; 4].into_iter().chain(order[..4].iter().map(|&id| if pass < 2 { -1 } else { id })));
            }
            assert_eq!(read_tensor(&path, "guess"), (vec![12, 2, 4], expected), "{backend}");
            assert_eq!(read(&path).1[88..92], Sample::new(&layer, 1, 11).ids);
        }
    }
}
