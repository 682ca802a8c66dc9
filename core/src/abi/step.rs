//! The kernels around the experts in a GPU step, from `templates/gpu/step/`.

use serde::{Deserialize, Serialize};

use super::{DevicePtr, KernelStruct};
use crate::kernel_struct;

super::shared_constants! {
    FAULT_BAD_ID = super::FAULT_BAD_ID;
    FAULT_RESIZED = 2;
    FAULT_NO_ANSWER = 3;
    GATE_SHUT = 0;
    GATE_OPEN = 1;
    /// The holder of an empty slot.
    NOBODY = u32::MAX;
    /// The source of a route whose row is the GPU's.
    FROM_GPU = -2i32 as u32;
    /// The fraction 1, in fixed point.
    WHOLE = 1 << 16;
    EXPERT_BITS = ftgen_formats::limits::EXPERTS.ilog2();
    /// What a use adds to a decayed score. Each step of its layer takes a `DECAY_STEPS`-th away.
    USE_SCORE = 1 << 16;
    DECAY_STEPS = 50;
    /// The uses that count in one step: a score stays below `MOST_USES * USE_SCORE * DECAY_STEPS`, and so 2^32.
    MOST_USES = 1024;
    /// The fetches of one ensure, which lists them in shared memory.
    MOST_FETCHES = 512;
    MOST_THREADS = 1024;
    PACK_THREADS = 256;
    COMBINE_THREADS = 128;
    MOST_COMBINE_BLOCKS = 64;
    /// Bytes between the copies of an answer.
    ANSWER_STRIDE = 128;
    /// Set in the sequence number of an answer that brings no rows. Sequence numbers wrap below it.
    REFUSED = 1 << 31;
}

/// Combine's grid for so many values of `y`; each block reads a copy of the answer.
pub fn combine_blocks(values: usize) -> usize {
    (values / 4).div_ceil(COMBINE_THREADS as usize).clamp(1, MOST_COMBINE_BLOCKS as usize)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepPlan {
    pub most_experts: usize,
    pub ensure_threads: u32,
    pub fetch_blocks: u32,
    pub fetch_threads: u32,
}

kernel_struct! {
    /// An expert of a layer.
    #[derive(Default)]
    pub struct Entry {
        /// -1 if it is not resident.
        slot: i32 as "i32",
        score: u32 as "u32",
        /// Its routes so far, for the usage profile.
        uses: u64 as "u64",
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct Slot {
        /// An index of the entries of all layers.
        holder: u32 as "u32",
        /// A copy of the holder's, so that the search for victims reads one array.
        score: u32 as "u32",
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct PoolState {
        slots: u32 as "u32",
        /// Counts resizes.
        generation: u32 as "u32",
        /// Counts launches of ensure.
        clock: u32 as "u32",
    }
}

kernel_struct! {
    /// What ensure has counted. An expert counts once per step, however many routes it has.
    #[derive(Default, PartialEq, Eq, Serialize)]
    pub struct Stats {
        /// Routed experts that were not resident.
        missing: u64 as "u64",
        /// Those of them that were fetched.
        fetched: u64 as "u64",
        /// Routed experts.
        active: u64 as "u64",
        /// Steps.
        calls: u64 as "u64",
    }
}

impl Stats {
    /// What was counted after `earlier` was read.
    pub fn since(&self, earlier: &Self) -> Self {
        let (missing, fetched) = (self.missing - earlier.missing, self.fetched - earlier.fetched);
        Self { missing, fetched, active: self.active - earlier.active, calls: self.calls - earlier.calls }
    }

    /// The share of the routed experts that were resident, if any were routed.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.active > 0).then(|| 1.0 - self.missing as f64 / self.active as f64)
    }

    /// The share of the misses that were fetched, if there were any.
    pub fn fetch_share(&self) -> Option<f64> {
        (self.missing > 0).then(|| self.fetched as f64 / self.missing as f64)
    }
}

kernel_struct! {
    /// The model of both sides' speed, in nanoseconds, and the step that it is waiting to learn from.
    #[derive(Default)]
    pub struct Balance {
        started: u64 as "u64",
        fetching: u64 as "u64",
        fetched: u64 as "u64",
        fetches: u32 as "u32",
        cpu_experts: u32 as "u32",
        cpu_each: f32 as "float",
        cpu_fixed: f32 as "float",
        link_each: f32 as "float",
        gpu_fixed: f32 as "float",
        round_trip: f32 as "float",
        savings: f32 as "float",
        trial_steps: u32 as "u32",
        /// In a trial, what the best split would have taken.
        forgone: f32 as "float",
    }
}

kernel_struct! {
    /// The GPU's end of the handshake.
    pub struct Channel {
        sequence: u32 as "u32",
        /// The running step has rung the doorbell.
        rung: u32 as "u32",
        failed: u32 as "u32",
    }
}

kernel_struct! {
    pub struct RequestHeader {
        layer: u32 as "u32",
        tokens: u32 as "u32",
        top_k: u32 as "u32",
    }
}

kernel_struct! {
    pub struct Answer {
        sequence: u32 as "u32",
        busy_ns: u32 as "u32",
        /// How long the request may have waited for a sleeping thread.
        late_ns: u32 as "u32",
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct PublishArguments {
        /// Null if ensure is not to publish.
        channel: DevicePtr as "Channel*",
        gate: DevicePtr as "u32*",
        doorbell: DevicePtr as "u32*",
        header: DevicePtr as "RequestHeader*",
        host_x: DevicePtr as "float4*",
        host_ids: DevicePtr as "i32*",
        host_weights: DevicePtr as "float*",
        x: DevicePtr as "const void*",
        cpu_ids: DevicePtr as "const i32*",
        weights: DevicePtr as "const void*",
        x_dtype: u32 as "u32",
        weights_dtype: u32 as "u32",
        layer: u32 as "u32",
        tokens: u32 as "u32",
        top_k: u32 as "u32",
        hidden: u32 as "u32",
    }
}

kernel_struct! {
    pub struct EnsureArguments {
        pool: DevicePtr as "PoolState*",
        slots: DevicePtr as "Slot*",
        /// The layer's, one per owned expert.
        entries: DevicePtr as "Entry*",
        ids: DevicePtr as "const void*",
        weights: DevicePtr as "const void*",
        route_slots: DevicePtr as "i32*",
        gpu_weights: DevicePtr as "void*",
        cpu_ids: DevicePtr as "i32*",
        sources: DevicePtr as "i32*",
        /// The count, then pairs of a record and its slot.
        fetches: DevicePtr as "uint2*",
        total_stats: DevicePtr as "Stats*",
        layer_stats: DevicePtr as "Stats*",
        /// Null to fetch `fraction` of the misses.
        balance: DevicePtr as "Balance*",
        fault: DevicePtr as "u32*",
        publish: PublishArguments as "PublishArguments",
        ids_dtype: u32 as "u32",
        weights_dtype: u32 as "u32",
        routes: u32 as "u32",
        experts: u32 as "u32",
        first_owned: u32 as "u32",
        owned: u32 as "u32",
        first_entry: u32 as "u32",
        generation: u32 as "u32",
        cap: u32 as "u32",
        fraction: u32 as "u32",
        lru: u32 as "u32",
        clamp: u32 as "u32",
        /// The routes are those that an earlier launch of this step left over, and have been counted.
        later_wave: u32 as "u32",
    }
}

kernel_struct! {
    pub struct FetchArguments {
        fetches: DevicePtr as "const uint2*",
        host: DevicePtr as "const uint4*",
        cache: DevicePtr as "uint4*",
        balance: DevicePtr as "Balance*",
        record_words: u32 as "u32",
        /// `host` holds just the listed records, in the list's order.
        staged: u32 as "u32",
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct CombineArguments {
        /// Null in a step without the CPU, as are the next two.
        channel: DevicePtr as "Channel*",
        answers: DevicePtr as "const u8*",
        cpu_rows: DevicePtr as "const uint4*",
        gpu_rows: DevicePtr as "const uint4*",
        sources: DevicePtr as "const i32*",
        y: DevicePtr as "void*",
        balance: DevicePtr as "Balance*",
        fault: DevicePtr as "u32*",
        /// Null, or a word that makes the whole output NaN if it is set.
        spoiled: DevicePtr as "const u32*",
        /// How long to poll for the answer; 0 if the stream has waited.
        spin_ns: u64 as "u64",
        y_dtype: u32 as "u32",
        tokens: u32 as "u32",
        top_k: u32 as "u32",
        hidden: u32 as "u32",
    }
}

kernel_struct! {
    pub struct PackArguments {
        ids: DevicePtr as "const void*",
        weights: DevicePtr as "const void*",
        packed_ids: DevicePtr as "i32*",
        packed_weights: DevicePtr as "float*",
        /// In elements, from token to token.
        ids_stride: u64 as "u64",
        weights_stride: u64 as "u64",
        ids_dtype: u32 as "u32",
        weights_dtype: u32 as "u32",
        routes: u32 as "u32",
        top_k: u32 as "u32",
    }
}

/// The structs in C, each after those that it names.
pub fn definitions() -> Vec<String> {
    macro_rules! each {
        ($($name:ident)*) => { vec![$($name::c_definition()),*] };
    }
    each!(Entry Slot PoolState Stats Balance Channel RequestHeader Answer
          PublishArguments EnsureArguments FetchArguments CombineArguments PackArguments)
}
