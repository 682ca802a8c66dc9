//! One context's use of one of our devices: it is given splits, and runs each as a step or passes it to ggml's CPU code.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ftgen::{Result, Team, Threads};

use crate::block::Block;
use crate::card::{self, Card};
use crate::cpu_backend::{self, CpuBackend};
use crate::ggml::{Backend, Device, DeviceKind, FAILED, Graph, Node, SUCCESS, Status, Table, api, layout};
use crate::instance::Instance;
use crate::layers::Seen;
use crate::lent_pool::{LentPool, lend};
use crate::team::{GgmlPool, openmp};
use crate::{devices, guard, layers, lock, options, report, rivals, staging, vacancy};

const UNKNOWN_NODES: &str =
    "the expert block lies partly on a GPU, or has nodes that ftgen does not compute, such as a LoRA's";
const INSPECTED: &str = "a callback looks into the expert block";

/// ggml's struct, and then ours.
#[repr(C)]
struct Object {
    table: Table,
    state: State,
}

struct State {
    card: Option<&'static Card>,
    /// llama.cpp sets it for each batch, from `-t` or `-tb`.
    threads: usize,
    /// The blocks of this context's graphs, which are loaded together. Its backends on cards share one list.
    seen: Arc<Mutex<Vec<Seen>>>,
    /// ggml-cuda's backend, and the inputs that we read where it left them, by the copy that the scheduler wanted.
    peer: Option<Backend>,
    originals: HashMap<usize, Node>,
    /// The context's CPU backend, and its threads in a build without OpenMP.
    cpu_backend: Option<Arc<CpuBackend>>,
    pool: Option<GgmlPool>,
    lent_pool: Option<LentPool>,
    /// A CPU backend of our own, for what we pass on.
    own_cpu: Option<Backend>,
}

pub fn new(device: Device) -> Backend {
    static GUID: [u8; 16] = *b"ftgen's backend.";
    let table = Table::of(&[
        (0, GUID.as_ptr() as usize),
        (1, name as *const () as usize),
        (2, free as *const () as usize),
        (layout().copy_async(), copy_input as *const () as usize),
        (layout().compute(), compute as *const () as usize),
        (layout().optimize(), study as *const () as usize),
        (layout().backend_device, device.0.as_ptr() as usize),
    ]);
    let (card, originals) = (devices::card_of(device), HashMap::new());
    // llama.cpp makes a context's backends one after another, in the devices' order.
    thread_local!(static ON_CARDS: RefCell<Arc<Mutex<Vec<Seen>>>> = RefCell::default());
    if card.is_some_and(|card| card.number == 0) {
        ON_CARDS.take();
    }
    let seen = if card.is_some() { ON_CARDS.with_borrow(Arc::clone) } else { Arc::default() };
    let cpu_backend = (openmp().is_none() || card.is_some()).then(cpu_backend::of_this_context).flatten();
    let state = State {
        card,
        threads: 1,
        seen,
        peer: None,
        originals,
        cpu_backend,
        pool: None,
        lent_pool: None,
        own_cpu: None,
    };
    Backend(NonNull::from(Box::leak(Box::new(Object { table, state }))).cast())
}

/// Valid during the call that brought the backend.
fn state(backend: Backend) -> &'static mut State {
    // SAFETY: `new` made it, and ggml uses a backend from one thread at a time.
    unsafe { &mut (*backend.0.cast::<Object>().as_ptr()).state }
}

extern "C" fn name(backend: Backend) -> *const c_char {
    devices::name((api().backend_get_device)(backend))
}

extern "C" fn free(backend: Backend) {
    guard((), || {
        card::synchronize_all();
        // SAFETY: `new` made it, and ggml frees it once. Its CPU backend is ours alone.
        unsafe {
            let object = Box::from_raw(backend.0.cast::<Object>().as_ptr());
            object.state.own_cpu.inspect(|cpu| (api().backend_free)(*cpu));
        }
    });
}

pub extern "C" fn set_threads(backend: Backend, threads: c_int) {
    state(backend).threads = threads.max(1) as usize;
}

/// Returns false to have the scheduler copy the input as usual.
extern "C" fn copy_input(from: Backend, backend: Backend, original: Node, copy: Node) -> bool {
    let (state, device) = (state(backend), (api().backend_get_device)(from));
    if state.card.is_some_and(|card| card.ggml_device == device) {
        // The scheduler keeps a split's input for the rest of the graph.
        state.peer = Some(from);
        state.originals.insert(copy.id(), original);
        return true;
    }
    if state.card.is_some() {
        // The copy may overwrite what an earlier step is still using.
        card::synchronize_all();
    }
    false
}

/// Called with each of our splits whenever a graph is scheduled, before any of it runs. The first is scheduled while the
/// context is made, so all its layers are known by the time that one is needed.
extern "C" fn study(backend: Backend, split: Graph) {
    guard((), || {
        let state = state(backend);
        state.originals.clear();
        let Some(block) = Block::read(split.nodes()) else { return layers::decline(split.nodes(), UNKNOWN_NODES) };
        let (weights, mut seen) = (block.down().id(), lock(&state.seen));
        if layers::learn(&block) && seen.iter().all(|seen| seen.weights != weights) {
            seen.push(Seen { weights, card: state.card });
        }
    });
}

extern "C" fn compute(backend: Backend, split: Graph) -> Status {
    guard(FAILED, || state(backend).compute(split))
}

impl State {
    fn compute(&mut self, split: Graph) -> Status {
        if split.nodes().iter().all(|node| node.is_idle()) {
            return SUCCESS;
        }
        if let Some(&cpu) = self.cpu_backend.as_ref().and_then(|own| own.get()).filter(|_| openmp().is_none()) {
            self.pool = self.pool.take().or_else(|| GgmlPool::new(cpu));
            lend(&mut self.lent_pool, cpu, self.threads);
        }
        let block = Block::read(split.nodes());
        let served = block.as_ref().and_then(|block| layers::serving(block, &lock(&self.seen), self.threads));
        if vacancy::weights_are_lost() {
            return FAILED;
        }
        let Some((block, (instance, layer))) = block.zip(served) else {
            layers::decline(split.nodes(), INSPECTED);
            return self.on_host(split, |state| state.pass_to_ggml(split));
        };
        instance.learn_router(layer, self.originals.get(&block.ids.id()).unwrap_or(&block.ids), self.card);
        match self.card {
            Some(card) if instance.has_on(layer, card) && Self::lies_on_card(&block) => {
                status(self.step_on_card(card, &instance, layer, &block))
            }
            _ => self.on_host(split, |state| status(instance.run(layer, &block, state.team()))),
        }
    }

    /// A card's device also reads our host buffers, for the sake of the weights.
    fn lies_on_card(block: &Block) -> bool {
        let arrays = [block.x, block.ids, block.y].into_iter().chain(block.weights);
        arrays.filter_map(|array| array.owner().buffer()).all(|buffer| !buffer.is_host())
    }

    fn step_on_card(&self, card: &Card, instance: &Instance, layer: usize, block: &Block) -> Result<()> {
        let lane = card.lane()?;
        let address = |node: Node| self.originals.get(&node.id()).unwrap_or(&node).data.get();
        lane.between(self.peer, || instance.enqueue(layer, block, &address, self.team(), &lane.stream))
    }

    fn on_host(&mut self, split: Graph, compute: impl FnOnce(&mut Self) -> Status) -> Status {
        rivals::notice_work();
        if self.card.is_none() {
            return compute(self);
        }
        self.peer.inspect(|peer| (api().backend_synchronize)(*peer));
        card::synchronize_all();
        for source in split.nodes().iter().flat_map(|node| node.sources).flatten() {
            self.originals.get(&source.id()).inspect(|original| (api().backend_tensor_copy)(original, source));
        }
        staging::on_host(split, || compute(self))
    }

    fn team(&self) -> Threads<'_> {
        let count = options().threads.unwrap_or(self.threads);
        let team = openmp().map(|team| team as &dyn Team).or(self.pool.as_ref().map(|pool| pool as &dyn Team));
        team.map_or(Threads::count(count), |team| Threads::of(team, count))
    }

    fn pass_to_ggml(&mut self, split: Graph) -> Status {
        let find = |(place, &node): (usize, &Node)| Some((place, node, layers::repacked(node)?));
        let products: Vec<_> = split.nodes().iter().enumerate().filter_map(find).collect();
        let copies: Vec<_> = products.iter().map(|(place, node, weights)| (*place, weights.instead_of(node))).collect();
        split.with_nodes(&copies, || self.compute_on_cpu(split))
    }

    fn compute_on_cpu(&mut self, split: Graph) -> Status {
        if let Some(pool) = &self.pool {
            return (api().backend_graph_compute_async)(pool.backend, split);
        }
        let Some(device) = (api().backend_dev_by_type)(DeviceKind::Cpu) else { return FAILED };
        self.own_cpu = self.own_cpu.or_else(|| (api().backend_dev_init)(device, None));
        let Some(cpu) = self.own_cpu else { return FAILED };
        let registry = (api().backend_dev_backend_reg)(device);
        // SAFETY: this is the signature that ggml gives the function.
        let set_threads = unsafe { registry.function::<extern "C" fn(Backend, c_int)>(c"ggml_backend_set_n_threads") };
        set_threads.inspect(|set_threads| set_threads(cpu, self.threads as c_int));
        (api().backend_graph_compute_async)(cpu, split)
    }
}

fn status(outcome: Result<()>) -> Status {
    outcome.inspect_err(|error| report::note(format!("a step failed: {error}"))).map_or(FAILED, |()| SUCCESS)
}
