//! The rate at which a pool's threads can read cold memory, which no expert kernel can beat.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use ftgen_codegen::{llvm, render};
use ftgen_formats::LINE_BYTES;
use ftgen_runtime::Options;
use ftgen_runtime::cpu::object::Object;
use ftgen_runtime::cpu::pool::{Placement, Pool};
use ftgen_runtime::cpu::tier::Tier;
use serde::Serialize;

use super::measure::{interleave, micros};

const TASK_BYTES: usize = 2 << 20;
/// The tasks that each thread gets, on average, in a timed step.
const TASKS_PER_THREAD: usize = 16;
/// Which pattern is fastest changes with the load on the machine.
const FINALISTS: usize = 4;

#[derive(Clone, Copy, Serialize)]
struct Pattern {
    streams: usize,
    /// How far ahead to prefetch; 0 for not at all.
    distance: usize,
    /// LLVM's hint: 3 prefetches into L1, and 2 or 1 into L2.
    locality: u8,
}

pub struct Ceiling {
    pool: Pool,
    code: Object,
    patterns: Vec<Pattern>,
    /// The patterns, by their speed on the first call.
    ranking: Vec<usize>,
    /// Counts tasks, which walk through the memory in order, so that none finds its bytes in a cache.
    cursor: usize,
}

impl Ceiling {
    pub fn new(options: &Options) -> Result<Self> {
        let prefetches = [(0, 0), (512, 3), (2048, 3), (1024, 2), (4096, 2), (16_384, 1)];
        let with = |streams| prefetches.map(|(distance, locality)| Pattern { streams, distance, locality });
        let patterns = [1, 2, 4, 8, 12, 16].map(with).concat();
        let source = render("cpu/read.ll.tera", &serde_json::json!({ "patterns": patterns }))?;
        let code = Object::load(&llvm::compile_cached(&source, Tier::from_user("portable")?)?)?;
        Ok(Self { pool: Pool::new(&Placement::from(options))?, code, patterns, ranking: Vec::new(), cursor: 0 })
    }

    /// GB/s over `memory`, with the fastest pattern.
    pub fn measure(&mut self, memory: &[&[u8]]) -> Result<f64> {
        let pieces = |bytes: &[u8]| bytes.len().min(TASK_BYTES);
        let pieces: Vec<_> = memory.iter().flat_map(|bytes| bytes.chunks_exact(pieces(bytes))).collect();
        if self.ranking.is_empty() {
            let rates = interleave(self.patterns.len(), 2, |pattern| self.step(pattern, &pieces))?;
            self.ranking.extend(0..rates.len());
            self.ranking.sort_by(|a, b| rates[*b].total_cmp(&rates[*a]));
        }
        let rates = interleave(FINALISTS, 3, |finalist| self.step(self.ranking[finalist], &pieces))?;
        Ok(rates.into_iter().fold(0.0, f64::max))
    }

    fn step(&mut self, pattern: usize, pieces: &[&[u8]]) -> Result<f64> {
        let (function, streams) = (self.code.function(&format!("read_{pattern}"))?, self.patterns[pattern].streams);
        // SAFETY: this is the template's signature.
        let read: unsafe extern "C" fn(*const u8, usize) = unsafe { std::mem::transmute(function) };
        // An odd number of lines, so that the streams do not share cache sets.
        let span = ((pieces[0].len() / streams / LINE_BYTES - 2) | 1) * LINE_BYTES;
        let tasks = TASKS_PER_THREAD * self.pool.threads();
        let claimed = AtomicUsize::new(self.cursor);
        self.cursor += tasks;
        let claim = || Some(claimed.fetch_add(1, Ordering::Relaxed)).filter(|task| *task < self.cursor);
        // SAFETY: the pieces are of one size, which holds `streams` spans. A prefetch past the end does not fault.
        let task = |task: usize| unsafe { read(pieces[task % pieces.len()].as_ptr(), span) };
        let time = micros(|| self.pool.run(|_| std::iter::from_fn(claim).for_each(task)))?;
        Ok((tasks * streams * span) as f64 / time / 1e3)
    }
}
