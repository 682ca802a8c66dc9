//! The rate at which a pool's threads can read cold memory, which no expert kernel can beat.

use anyhow::Result;
use ftgen_codegen::{llvm, render};
use ftgen_formats::LINE_BYTES;
use ftgen_runtime::Options;
use ftgen_runtime::cpu::object::Object;
use ftgen_runtime::cpu::pool::{Phase, Placement, Pool};
use ftgen_runtime::cpu::tier::Tier;
use serde::Serialize;

use super::measure::{interleave, micros};

const TASK_BYTES: usize = 2 << 20;
/// The tasks that each thread gets, on average, in a timed step.
const TASKS_PER_THREAD: usize = 16;

#[derive(Clone, Copy, Serialize)]
struct Pattern {
    streams: usize,
    /// How far ahead to prefetch; 0 for not at all.
    distance: usize,
    /// LLVM's hint: 3 prefetches into L1, and 2 into L2.
    locality: u8,
}

pub struct Ceiling {
    pool: Pool,
    code: Object,
    patterns: Vec<Pattern>,
    best: Option<usize>,
    /// Counts tasks, which walk through the memory in order, so that none finds its bytes in a cache.
    cursor: usize,
}

impl Ceiling {
    pub fn new(options: &Options) -> Result<Self> {
        let prefetches = [(0, 0), (512, 3), (2048, 3), (1024, 2), (4096, 2)];
        let with = |streams| prefetches.map(|(distance, locality)| Pattern { streams, distance, locality });
        let patterns = [1, 2, 4, 8].map(with).concat();
        let source = render("cpu/read.ll.tera", &serde_json::json!({ "patterns": patterns }))?;
        let code = Object::load(&llvm::compile_cached(&source, Tier::from_user("portable")?)?)?;
        Ok(Self { pool: Pool::new(&Placement::from(options))?, code, patterns, best: None, cursor: 0 })
    }

    /// GB/s over `memory`, with the pattern that was fastest on the first call.
    pub fn measure(&mut self, memory: &[&[u8]]) -> Result<f64> {
        let pieces = |bytes: &[u8]| bytes.len().min(TASK_BYTES);
        let pieces: Vec<_> = memory.iter().flat_map(|bytes| bytes.chunks_exact(pieces(bytes))).collect();
        let best = match self.best {
            Some(best) => best,
            None => {
                let rates = interleave(self.patterns.len(), 3, |pattern| self.step(pattern, &pieces))?;
                (0..rates.len()).max_by(|a, b| rates[*a].total_cmp(&rates[*b])).expect("there are patterns")
            }
        };
        self.best = Some(best);
        Ok(interleave(1, 9, |_| self.step(best, &pieces))?[0])
    }

    fn step(&mut self, pattern: usize, pieces: &[&[u8]]) -> Result<f64> {
        let (function, streams) = (self.code.function(&format!("read_{pattern}"))?, self.patterns[pattern].streams);
        // SAFETY: this is the template's signature.
        let read: unsafe extern "C" fn(*const u8, usize) = unsafe { std::mem::transmute(function) };
        // An odd number of lines, so that the streams do not share cache sets.
        let span = ((pieces[0].len() / streams / LINE_BYTES - 2) | 1) * LINE_BYTES;
        let tasks = TASKS_PER_THREAD * self.pool.threads();
        let (phase, first) = (Phase::new(tasks), self.cursor);
        self.cursor += tasks;
        // SAFETY: the pieces are of one size, which holds `streams` spans. A prefetch past the end does not fault.
        let task = |task: usize| unsafe { read(pieces[(first + task) % pieces.len()].as_ptr(), span) };
        Ok((tasks * streams * span) as f64 / micros(|| self.pool.run(|worker| phase.each(worker, task)))? / 1e3)
    }
}
