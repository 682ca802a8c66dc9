//! The kernels of a GPU step that look ahead, from `templates/gpu/step/`. `docs/look-ahead.md` explains the words.

use super::step::{CombineArguments, EnsureArguments, FetchArguments};
use super::{DevicePtr, KernelStruct};
use crate::kernel_struct;

super::shared_constants! {
    /// One warp sorts them.
    MOST_GUESSES = 32;
    /// A larger batch has more misses than any idle time could cover, so its first tokens guess for it.
    MOST_GUESSING_TOKENS = 4;
    MOST_SPARES = 8;
    /// A record arrives in so many parts, and a step uses those that have.
    RECORD_PARTS = 16;
    /// A forecast's last copy has so many. It is meant to be under way when the step begins, so that the link never rests.
    LAST_PARTS = 4;
    /// A *receipt* is a forecast's sequence number, and below it this many bits that count the parts that have arrived.
    RECEIPT_BITS = 8;
}

kernel_struct! {
    /// What a layer's next step is expected to need. The host reads a copy.
    #[derive(Default)]
    pub struct Forecast {
        /// Counted from the first owned one. Those for the link come first, in the order of their spare slots, then
        /// those for the CPU's caches, the other uncached ones, and the resident ones.
        experts: [u32; MOST_GUESSES as usize] as "Guesses",
        count: u32 as "u32",
        layer: u32 as "u32",
        link_parts: u32 as "u32",
        warmed: u32 as "u32",
        /// Counts the forecasts that the host has been sent.
        sequence: u32 as "u32",
    }
}

kernel_struct! {
    /// Over the steps that had guesses, apart from `refills`. An expert counts once in a step.
    #[derive(Default)]
    pub struct GuessCounts {
        routed: u64 as "u64",
        /// Routed experts that had been guessed.
        recalled: u64 as "u64",
        missing: u64 as "u64",
        /// What had arrived of the missing ones, and how many of them the CPU was to warm.
        early_parts: u64 as "u64",
        warmed: u64 as "u64",
        refills: u64 as "u64",
    }
}

kernel_struct! {
    /// What ensure tells the later kernels of its step.
    #[derive(Default)]
    pub struct Arrivals {
        /// The cache slot that each spare slot is copied to, or `NOBODY`.
        slots: [u32; MOST_SPARES as usize] as "Spares",
        sequence: u32 as "u32",
        parts: u32 as "u32",
        /// What `fetch_ahead` does for the next layer: a `Task`.
        task: u32 as "u32",
        /// The fetches' worth that had arrived, and the CPU's experts that it was to warm.
        early: f32 as "float",
        warm: f32 as "float",
    }
}

kernel_struct! {
    /// The state of looking ahead, in device memory, so that graphs follow it.
    #[derive(Default)]
    pub struct Outlook {
        counts: GuessCounts as "GuessCounts",
        /// When the link and the CPU had both finished their last real work.
        idle_since: u64 as "u64",
        /// The pool of the expert that is on its way to refill the cache, or null if the forecast is of guesses.
        refill_pool: DevicePtr as "const PoolState*",
        forecast: Forecast as "Forecast",
        arrivals: Arrivals as "Arrivals",
        /// That expert's index among all layers' entries, and the steps that it has been on its way.
        refill_entry: u32 as "u32",
        refill_steps: u32 as "u32",
        /// The score of the last expert that was evicted.
        coldest: u32 as "u32",
        steps: u32 as "u32",
        /// The bytes that arrive in each idle nanosecond, and whether that held the last forecast back.
        link_rate: f32 as "float",
        link_was_short: u32 as "u32",
        /// The CPU's time for a warmed expert, as a share of its time for another.
        warm_cost: f32 as "float",
        /// Running means for a step: the uncached experts that were guessed, and those of them that were routed to.
        guessed: f32 as "float",
        right: f32 as "float",
        /// Whether the host is to get the forecast.
        is_sent: u32 as "u32",
        /// How many blocks of the running `fetch_ahead` have scored their experts, and how many are ready for the host.
        scored_blocks: u32 as "u32",
        ready_blocks: u32 as "u32",
    }
}

kernel_struct! {
    pub struct EnsureAheadArguments {
        ensure: EnsureArguments as "EnsureArguments",
        outlook: DevicePtr as "Outlook*",
        receipts: DevicePtr as "const u32*",
        /// For each layer, the nanoseconds that the link and the CPU are idle before its step.
        idle: DevicePtr as "float*",
        layer: u32 as "u32",
        next_layer: u32 as "u32",
        can_guess: u32 as "u32",
        can_refill: u32 as "u32",
    }
}

kernel_struct! {
    /// The layer that a forecast is for, and the way to the host. Odd and even forecasts each have their own receipt,
    /// copy on the host and spare slots, so that one can be on its way while a step uses the one before.
    pub struct ForecastArguments {
        outlook: DevicePtr as "Outlook*",
        receipts: DevicePtr as "u32*",
        doorbell: DevicePtr as "u32*",
        host_forecasts: DevicePtr as "Forecast*",
        idle: DevicePtr as "const float*",
        pool: DevicePtr as "const PoolState*",
        entries: DevicePtr as "const Entry*",
        /// Null if no CPU computes.
        balance: DevicePtr as "const Balance*",
        layer: u32 as "u32",
        first_owned: u32 as "u32",
        owned: u32 as "u32",
        first_entry: u32 as "u32",
        record_bytes: u32 as "u32",
        /// 0 if the link cannot read the layer.
        spares: u32 as "u32",
        /// The host is to get every uncached guess, and read those that it lacks.
        is_on_disk: u32 as "u32",
    }
}

kernel_struct! {
    pub struct FetchAheadArguments {
        fetch: FetchArguments as "FetchArguments",
        next: ForecastArguments as "ForecastArguments",
        spare_slots: DevicePtr as "const uint4*",
        x: DevicePtr as "const void*",
        /// bf16 `[experts, hidden]`
        router: DevicePtr as "const uint4*",
        /// For each expert, what is added to its logit, and what to the sigmoid of that.
        biases: DevicePtr as "const float2*",
        /// Scratch memory: `[tokens, experts]`.
        keys: DevicePtr as "u32*",
        /// From one spare slot to the next. The two forecasts' slots alternate.
        spare_words: u32 as "u32",
        x_dtype: u32 as "u32",
        tokens: u32 as "u32",
        hidden: u32 as "u32",
        experts: u32 as "u32",
        top_k: u32 as "u32",
        /// The first blocks of the grid. The others guess, and copy from the spare slots.
        fetching_blocks: u32 as "u32",
    }
}

kernel_struct! {
    pub struct CombineAheadArguments {
        combine: CombineArguments as "CombineArguments",
        outlook: DevicePtr as "Outlook*",
    }
}

kernel_struct! {
    pub struct PrefetchArguments {
        next: ForecastArguments as "ForecastArguments",
        ids: DevicePtr as "const void*",
        ids_dtype: u32 as "u32",
        count: u32 as "u32",
    }
}

/// The structs in C, each after those that it names. They follow [`super::step::definitions`].
pub fn definitions() -> Vec<String> {
    macro_rules! each {
        ($($name:ident)*) => {
            vec!["typedef u32 Guesses[MOST_GUESSES], Spares[MOST_SPARES];".into(), $($name::c_definition()),*]
        };
    }
    each!(Forecast GuessCounts Arrivals Outlook EnsureAheadArguments ForecastArguments FetchAheadArguments
          CombineAheadArguments PrefetchArguments)
}
