//! ftgen's experts for the layers of one model that run on the host, or for those that run on cards.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ftgen::{Backend, Bundle, DeviceArray, Dtype, Experts, Model, Result, Step, Threads};
use ftgen_core::Size;
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::gpu::cache::sizing::CacheSize;
use ftgen_runtime::gpu::driver::{Buffer, Stream};
use ftgen_runtime::setup::Setup;
use ftgen_runtime::store::Records;
use ftgen_runtime::{host_cache, memory};

use crate::block::Block;
use crate::card::{self, Card};
use crate::ggml::Node;
use crate::layer::{Layer, record_bytes};
use crate::{kernels, lock, options, packed_copy, report, rivals, room, router};

/// llama.cpp warms a model up with fewer tokens, and may load a draft model after that.
const WARM_UP_TOKENS: usize = 8;
/// Bytes a second at which a GPU is sent weights that are not pinned.
const PAGEABLE_RATE: f64 = 10e9;
/// From here on, a batch takes the CPU a time in proportion to its tokens.
const LONG_BATCH: usize = 128;
/// A thread holds the expert that it packs twice. All together then add about 3% to the experts' memory.
const EXPERTS_PER_PACKER: usize = 32;

pub struct Instance {
    /// Each layer's, or none on the host.
    cards: Vec<&'static Card>,
    state: Mutex<State>,
    faster_up_to_tokens: AtomicUsize,
}

struct State {
    experts: Experts,
    /// The tokens, of all layers together, after which the cache takes the free memory; `None` once it has.
    tokens_until_growth: Option<usize>,
    /// Whether the cache's size is ours to choose.
    elastic: bool,
    /// Whether decoding has been moved to ggml's threads.
    borrows_team: bool,
    /// For each layer, whether its router is yet to be looked for.
    lacks_router: Vec<bool>,
    /// The weights of blocks that have none, on the host and on each card, by its number.
    ones: Vec<f32>,
    ones_on_cards: HashMap<usize, Buffer>,
}

/// What it takes to run layers in one place, before any weight is read.
struct Plan {
    setup: Setup,
    bundle: Bundle,
}

impl Plan {
    /// `threads` is llama.cpp's number.
    fn new(layers: &[Arc<Layer>], cards: &[&Card], threads: usize) -> Result<Self> {
        let specs = layers.iter().map(|layer| layer.spec().clone()).collect();
        let geometry = Model { checkpoint: ftgen_checkpoint::Model::synthetic(specs, 0)? };
        let open = |number: usize| card::all()[number].lane().map(|lane| lane.stream.device().clone());
        let device = cards.first().map(|card| open(card.number)).transpose()?;
        let mut options = options().clone();
        (options.layers, options.experts, options.openmp, options.host_bytes) = (None, None, false, None);
        options.devices = device.as_ref().map(|_| cards.iter().map(|card| card.number).collect());
        options.current_context = false;
        options.backend = match (&device, options.backend) {
            (None, _) => Backend::Cpu,
            (Some(device), Backend::Auto) if options.reads_in_place(device) => Backend::Gpu,
            (_, Backend::Auto) => Backend::Hybrid,
            (_, asked) => asked,
        };
        room::size_buffers(&mut options, cards)?;
        let mut setup = Setup::choose_on(open, &geometry, &options, None)?;
        let schedules = ftgen::kernels::tuned_schedules(&options, device.as_ref())?;
        // SAFETY: every way to the weights leads through the lock that `layers::serving` holds while it loads.
        let bundle = unsafe { kernels::build(setup.keys(), schedules, layers) }?;

        let cores = Placement::from(&options).resolve()?.threads();
        match device {
            // llama.cpp's own thread spins while it waits for the card.
            Some(_) => setup.decided.threads = Some(threads.min(cores - 1).max(1)),
            // Every step runs on ggml's threads.
            None => setup.asked.threads = Some(1),
        }
        Ok(Self { setup, bundle })
    }

    fn assemble(mut self, records: &[Arc<Records>]) -> Result<State> {
        let options = &mut self.setup.asked;
        let has_cache = matches!(options.backend, Backend::Hybrid | Backend::Offload);
        let elastic = has_cache && options.slots.is_none() && options.cache_bytes.is_none();
        if elastic {
            options.slots = Some(0);
        }
        let experts = Experts::assemble(self.setup, records.iter().cloned().enumerate().collect(), &self.bundle)?;
        let tokens_until_growth = elastic.then_some(WARM_UP_TOKENS * records.len());
        let lacks_router = vec![experts.uses_routers(); records.len()];
        Ok(State {
            experts,
            tokens_until_growth,
            elastic,
            borrows_team: false,
            lacks_router,
            ones: Vec::new(),
            ones_on_cards: HashMap::new(),
        })
    }
}

impl Instance {
    /// Returns each layer's instance and number, or why ggml must keep it. `cards` has each layer's, or none. If one
    /// fails, the CPU takes all the layers.
    pub fn load(
        layers: &[Arc<Layer>],
        cards: &[&'static Card],
        threads: usize,
    ) -> Vec<Result<(Arc<Self>, usize), String>> {
        let added = layers.iter().map(|layer| layer.added_bytes()).sum::<u64>();
        let too_little = memory::available().filter(|&available| added > available);
        let budget = host_cache::budget(record_bytes(layers), options(), too_little);
        let mut packed: Vec<Result<Arc<Records>, String>> = Vec::new();
        if let Some(budget) = budget {
            match packed_copy::records(layers, budget) {
                Ok(records) => packed.extend(records.into_iter().map(|layer| layer.map_err(|error| error.to_string()))),
                Err(error) => return vec![Err(error.to_string()); layers.len()],
            }
        }
        let mut attempt = |cards: &[&'static Card]| -> Result<Self> {
            let mut plan = Plan::new(layers, cards, threads)?;
            if budget.is_some() && plan.setup.decided.backend == Backend::Gpu {
                return Err(ftgen::Error::Memory("the backend gpu needs every expert in RAM".into()));
            }
            plan.setup.decided.host_bytes = budget;
            if packed.is_empty() {
                // `host_bytes` may allow more than there is.
                if too_little.is_some() {
                    let reason = "the experts are larger than the free memory, so they stay mapped";
                    return Err(ftgen::Error::Memory(reason.into()));
                }
                let mut seating = Placement::from(options()).resolve()?;
                let experts: usize = layers.iter().map(|layer| layer.spec().experts).sum();
                seating.cpus.truncate(experts.div_ceil(EXPERTS_PER_PACKER));
                let pack = |layer: &Arc<Layer>| layer.pack(&seating.nodes).map_err(|error| error.to_string());
                seating.load(|| packed.extend(layers.iter().map(pack)));
            }
            let cards: Vec<_> =
                cards.iter().zip(&packed).filter(|(_, own)| own.is_ok()).map(|(&card, _)| card).collect();
            plan.setup.keep_layers(|layer| packed[layer].is_ok());
            let state = plan.assemble(&packed.iter().flatten().cloned().collect::<Vec<_>>())?;
            Ok(Self { cards, state: Mutex::new(state), faster_up_to_tokens: AtomicUsize::new(usize::MAX) })
        };
        let loaded = attempt(cards).or_else(|error| {
            if cards.is_empty() {
                return Err(error);
            }
            report::note(format!("the experts do not use the GPU: {error}"));
            attempt(&[])
        });
        let instance = match loaded {
            Ok(instance) => Arc::new(instance),
            Err(error) => return vec![Err(error.to_string()); layers.len()],
        };
        if packed.iter().any(Result::is_ok) {
            report::serves(&instance, instance.describe());
        }
        let mut numbers = 0..;
        packed
            .into_iter()
            .map(|records| records.map(|_| (instance.clone(), numbers.next().unwrap_or_default())))
            .collect()
    }

    fn describe(&self) -> String {
        let mut state = lock(&self.state);
        let (report, layers) = (state.experts.report().unwrap_or_default(), state.experts.layers());
        let formats =
            Vec::from_iter(layers.iter().map(|layer| layer.format.as_str()).collect::<BTreeSet<_>>()).join(", ");
        let cpu = report.isa.as_ref().map(|tier| format!("the CPU ({tier})"));
        let places = Vec::from_iter(report.gpu.into_iter().chain(report.other_gpus).map(|gpu| gpu.device).chain(cpu))
            .join(" and ");
        let (size, rest) = (Size(report.host_bytes), report.disk.map_or("", |_| " in RAM, and the others on disk"));
        let noun = if layers.len() == 1 { "layer" } else { "layers" };
        format!("serves the experts of {} {noun} ({formats}; {size}{rest}) on {places}", layers.len())
    }

    pub fn has_on(&self, layer: usize, card: &Card) -> bool {
        self.cards.get(layer).is_some_and(|own| own.number == card.number)
    }

    pub fn is_on_host(&self) -> bool {
        self.cards.is_empty()
    }

    pub fn faster_up_to_tokens(&self) -> usize {
        self.faster_up_to_tokens.load(Ordering::Relaxed)
    }

    /// Takes a layer's router from the first graph that runs it. `ids` is the node that llama.cpp computed.
    pub fn learn_router(&self, layer: usize, ids: Node, card: Option<&Card>) {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.lacks_router[layer]) {
            // Some layers route by a table, or by a quantized router. They get no guesses.
            let _ = state.experts.set_router(layer, router::tensors(ids, card));
        }
    }

    /// Runs a block whose arrays are in host memory.
    pub fn run(&self, layer: usize, block: &Block, threads: Threads) -> Result<()> {
        let (mut state, start) = (lock(&self.state), Instant::now());
        let ones = state.ones(block).as_ptr() as u64;
        for mut step in steps(block, &|node| node.data.get(), ones) {
            step.threads = threads;
            // SAFETY: the block's arrays have been checked, and ggml runs nothing else on them meanwhile.
            unsafe { state.experts.run(layer, &step) }?;
        }
        if block.tokens() >= LONG_BATCH {
            let shape = &state.experts.layers()[layer];
            let sending = (shape.experts * shape.bytes_per_expert) as f64 / PAGEABLE_RATE;
            let tokens = block.tokens() as f64 * sending / start.elapsed().as_secs_f64();
            self.faster_up_to_tokens.store((tokens as usize).max(LONG_BATCH), Ordering::Relaxed);
        }
        drop(state);
        report::count_step();
        Ok(())
    }

    /// Enqueues a block whose arrays are on the card, where `address` finds them. A prompt's share for the CPU runs on
    /// ggml's `threads`, which have just looked its embeddings up, and would spin on our own threads' cores.
    pub fn enqueue(
        &self,
        layer: usize,
        block: &Block,
        address: &dyn Fn(Node) -> *mut u8,
        threads: Threads,
        stream: &Stream,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        state.grow_caches(block.tokens())?;
        if rivals::team_is_busy() && !state.borrows_team {
            state.borrow_team()?;
        }
        let ones = state.ones_on_card(block, self.cards[layer].number, stream)?;
        for mut step in steps(block, address, ones) {
            step.threads = threads;
            let stream = stream.raw() as *mut _;
            // SAFETY: the block's arrays have been checked, and ggml-cuda touches them again only after our event.
            unsafe { state.experts.start(layer, &step, stream).and_then(|()| state.experts.wait(stream)) }?;
        }
        drop(state);
        report::count_step();
        Ok(())
    }

    /// Empties the cache until the next tokens that are more than a warm-up.
    pub fn make_room(&self) {
        let mut state = lock(&self.state);
        if state.elastic && state.tokens_until_growth.is_none() {
            state.tokens_until_growth = Some(WARM_UP_TOKENS * state.experts.layers().len());
            if let Err(error) = state.experts.resize_cache(0) {
                report::note(format!("the GPU cache did not shrink: {error}"));
            }
        }
    }

    /// `None` while a step is running, which at exit may never end.
    pub fn report(&self) -> Option<ftgen::Report> {
        self.state.try_lock().ok()?.experts.report().ok()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        card::synchronize_all();
        report::ended(self.report());
    }
}

impl State {
    fn ones(&mut self, block: &Block) -> &[f32] {
        let routes = if block.weights.is_none() { block.tokens() * block.top_k } else { 0 };
        self.ones.resize(self.ones.len().max(routes), 1.0);
        &self.ones
    }

    fn ones_on_card(&mut self, block: &Block, card: usize, stream: &Stream) -> Result<u64> {
        let bytes = size_of_val(self.ones(block));
        if bytes > self.ones_on_cards.get(&card).map_or(0, Buffer::bytes) {
            stream.synchronize()?;
            self.ones_on_cards.insert(card, stream.device().upload(&self.ones)?);
        }
        Ok(self.ones_on_cards.get(&card).map_or(0, Buffer::ptr))
    }

    fn borrow_team(&mut self) -> Result<()> {
        self.borrows_team = true;
        for gpu in self.experts.cards()?.all()? {
            if gpu.take_turns()? {
                report::note(
                    "llama.cpp keeps its threads busy in every token, so the experts take turns with it on them".into(),
                );
            }
        }
        Ok(())
    }

    fn grow_caches(&mut self, tokens: usize) -> Result<()> {
        let Some(left) = self.tokens_until_growth else { return Ok(()) };
        self.tokens_until_growth = left.checked_sub(tokens).filter(|_| tokens <= WARM_UP_TOKENS);
        if self.tokens_until_growth.is_some() {
            return Ok(());
        }
        for gpu in self.experts.cards()?.all()? {
            let room = room::for_cache(gpu.device().free_bytes()?);
            if room == 0 {
                report::note(
                    "llama.cpp has left no GPU memory for a cache of experts; --cpu-moe would leave some".into(),
                );
            }
            if let Err(error) = gpu.resize(CacheSize::Bytes(room)) {
                report::note(format!("the GPU cache did not grow: {error}"));
                gpu.resize(CacheSize::Slots(0))?;
            }
        }
        Ok(())
    }
}

/// One step, unless the tokens' rows of `x` lie apart, as in the warm-up of a model that weights its inputs.
fn steps<'a>(block: &Block, address: &dyn Fn(Node) -> *mut u8, ones: u64) -> impl Iterator<Item = Step<'a>> + use<'a> {
    let array = |node: Node, dtype| DeviceArray { address: address(node) as u64, dtype };
    let weights =
        block.weights.map_or(DeviceArray { address: ones, dtype: Dtype::F32 }, |node| array(node, Dtype::F32));
    let (x, ids, y) = (array(block.x, Dtype::F32), array(block.ids, Dtype::I32), array(block.y, Dtype::F32));
    let mut whole = Step::new(block.tokens(), block.top_k, x, ids, weights, y);
    whole.ids_stride = block.ids.strides[1] / 4;
    whole.weights_stride = block.weights.map_or(block.top_k, |weights| weights.shape[1]);

    let [hidden, rows, tokens, _] = block.x.shape;
    let each = if rows == 1 { tokens } else { 1 };
    (0..tokens).step_by(each).map(move |token| {
        let mut step = whole;
        (step.tokens, step.x, step.y) = (each, x.skip(token * rows * hidden), y.skip(token * hidden));
        (step.ids, step.weights) = (ids.skip(token * whole.ids_stride), weights.skip(token * whole.weights_stride));
        step
    })
}
