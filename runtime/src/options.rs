//! How a model is to be run.

use std::ops::Range;
use std::path::PathBuf;

use ftgen_core::{Precision, named_enum};
use serde::{Deserialize, Serialize};

use crate::gpu::driver::Device;
use crate::gpu::prefill::Streamer;

named_enum! {
    /// Where experts are kept and computed.
    Backend, "backend" {
        /// Chosen from the machine, the model and the profile.
        #[default]
        Auto = "auto",
        /// Everything on the CPU.
        Cpu = "cpu",
        /// Every expert resident on the GPU.
        Gpu = "gpu",
        /// A GPU cache; every miss is fetched.
        Offload = "offload",
        /// A GPU cache; some misses are fetched while the CPU computes the others.
        Hybrid = "hybrid",
    }
}

named_enum! {
    /// Which expert a full GPU cache gives up.
    Policy, "cache policy" {
        /// The one used least, counting recent steps most.
        #[default]
        Decayed = "decayed",
        /// The one used longest ago.
        Lru = "lru",
    }
}

named_enum! {
    /// Which layers share GPU slots.
    Pools, "kind of pools" {
        /// Those whose experts have the same formats and sizes.
        #[default]
        PerLayout = "layout",
        /// None.
        PerLayer = "layer",
    }
}

named_enum! {
    /// How the GPU waits for the CPU. A way that fails its trial at start-up yields to the next.
    Wait, "way to wait" {
        /// A stream memory operation, which keeps no kernel running.
        Stream = "stream",
        /// A kernel polls, if the step has asked anything of the CPU.
        #[default]
        Spin = "spin",
        /// The caller's thread blocks, so steps cannot be captured.
        Host = "host",
    }
}

/// Execution options. Start from `Options::default()` and set what you need.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// Where experts run.
    pub backend: Backend,
    /// The accuracy contract.
    pub precision: Precision,
    /// A token's bits then depend on neither the threads nor its batch; for integer and table formats, nor on the
    /// tier, the backend or the cache. Long prompts are slower.
    pub reproducible: bool,
    /// Do not read the profile that `ftgen tune` and `ftgen bench bw` keep for this machine.
    pub ignore_profile: bool,
    /// The model's layers to load, by number; all by default.
    pub layers: Option<Vec<usize>>,
    /// The experts that this instance owns; all by default. Routes to the others add nothing.
    pub experts: Option<Range<usize>>,
    /// The most RAM for a packed file's experts. The others are read when they are routed to. By
    /// default it is all of them, or three quarters of the available memory if they do not fit.
    pub host_bytes: Option<usize>,
    /// A file that gets every step's routes, for `ftgen bench cache`. GPU steps then block the host, and cannot be captured.
    pub trace: Option<PathBuf>,

    /// CPU threads, the caller included; by default one per physical core that the process may use.
    pub threads: Option<usize>,
    /// The logical CPUs to pin the threads to.
    pub cores: Option<Vec<usize>>,
    /// (index, count): take that share of the machine's cores, to keep several processes apart.
    pub rank: Option<(usize, usize)>,
    /// On the `cpu` backend, run on the threads of the OpenMP runtime that the process has loaded, such as PyTorch's.
    pub openmp: bool,
    /// A CPU tier by name; by default the best that the processor and the bundle have.
    pub isa: Option<String>,
    /// Whether the CPU reads an expert once for all its tokens. Switch it off only to measure.
    pub dedup: bool,

    /// The GPU's ordinal.
    pub device: usize,
    /// For several GPUs, in the place of `device`: the ordinal for each loaded layer, in the layers' order. Each GPU has a
    /// cache of the size that the options give.
    pub devices: Option<Vec<usize>>,
    /// Whether the `gpu` backend reads the experts where they are in host memory. By default it does on a GPU whose
    /// memory is the system's, and `auto` then chooses that backend.
    pub in_place: Option<bool>,
    /// Use the calling thread's current CUDA context or HIP device, rather than the primary context of `device`.
    pub current_context: bool,
    /// Experts that the GPU cache holds.
    pub slots: Option<usize>,
    /// The GPU cache's size, if `slots` is not given; by default most of the free memory.
    pub cache_bytes: Option<usize>,
    /// If neither of those is given: the cache takes all the GPU's free memory but this much.
    pub reserve_bytes: Option<usize>,
    /// The largest batch that takes the decode path on the GPU.
    pub max_decode_tokens: usize,
    /// On the `gpu` backend, take that limit from the profile, where `ftgen tune` has measured it. Otherwise lower it
    /// for float weights with few experts, and raise it for other weights with many.
    pub tuned_decode_tokens: bool,
    /// GPU memory for longer batches, which run in as many chunks as it takes; by default up to 1 GiB. With 0, they
    /// go through the decode kernels.
    pub workspace_bytes: Option<usize>,
    /// GPU memory through which a longer batch's experts come from the host.
    #[doc(hidden)]
    #[serde(skip)]
    pub staging_bytes: usize,
    /// The GPU cache's policy.
    pub policy: Policy,
    /// The GPU cache's pools.
    pub pools: Pools,
    /// A recorded expert-use profile, which sizes the pools and fills them at start-up.
    pub usage: Option<PathBuf>,
    /// The share of a hybrid step's misses that is fetched, from 0 to 1. By default it tunes itself.
    pub fetch_fraction: Option<f32>,
    /// Whether the next layer's likely misses are fetched between steps, where that pays. It changes no output.
    pub look_ahead: bool,
    /// How the GPU waits for the CPU.
    pub wait: Wait,
    /// The longest that the GPU waits for the CPU, or a step for the disk, in milliseconds.
    pub deadline_ms: u64,
}

impl Options {
    pub(crate) fn deadline(&self) -> std::time::Duration {
        std::time::Duration::from_millis(self.deadline_ms)
    }

    #[doc(hidden)]
    pub fn reads_in_place(&self, device: &Device) -> bool {
        self.in_place.unwrap_or(device.info().integrated)
    }

    /// Whether anything would use the routers.
    pub(crate) fn guesses(&self) -> bool {
        let has_cache = matches!(self.backend, Backend::Offload | Backend::Hybrid) || self.host_bytes.is_some();
        (self.look_ahead && has_cache) || self.trace.is_some()
    }

    /// Whether long batches on a GPU go to the grouped GEMM.
    #[doc(hidden)]
    pub fn uses_prefill(&self) -> bool {
        !self.reproducible && self.workspace_bytes != Some(0)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            precision: Precision::Fast,
            reproducible: false,
            ignore_profile: false,
            layers: None,
            experts: None,
            host_bytes: None,
            trace: None,
            threads: None,
            cores: None,
            rank: None,
            openmp: false,
            isa: None,
            dedup: true,
            device: 0,
            devices: None,
            in_place: None,
            current_context: false,
            slots: None,
            cache_bytes: None,
            reserve_bytes: None,
            max_decode_tokens: 64,
            tuned_decode_tokens: false,
            workspace_bytes: None,
            staging_bytes: Streamer::STAGING_BYTES,
            policy: Policy::Decayed,
            pools: Pools::PerLayout,
            usage: None,
            fetch_fraction: None,
            look_ahead: true,
            wait: Wait::Spin,
            deadline_ms: 10_000,
        }
    }
}
