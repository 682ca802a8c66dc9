//! The CPU's schedule.

use ftgen_formats::Codes;

use super::codebook::Search;
use super::isa::{Dot, Isa};
use super::path::Way;
use crate::{Error, Key, Knob, Result, Schedule};

pub fn knobs(key: &Key) -> Vec<Knob> {
    let Ok(isa) = key.target.parse().map(Isa::of) else { return Vec::new() };
    let layer = &key.problem.layer;
    // Narrower tiers spend longer on each line of a narrow format, and then have no use for many in flight.
    let streams = match layer.up.format.codes.words() {
        _ if isa.has("avx512f") => 8,
        ..=4 if isa.has("avx2") => 2,
        _ => 4,
    };
    let mut knobs = vec![
        // A thread prefetches the next window of weights in this many streams. The hardware's own prefetcher follows
        // each, and so keeps more lines in flight than it does for one.
        Knob::new("streams", streams, [2, 4, 8]),
        // 3 prefetches into L1 and 2 into L2. 1 means L2 on x86 too, where it measures best, but L3 on Arm.
        Knob::new("locality", if isa.has("neon") { 2 } else { 1 }, [1, 2, 3]),
        // A thread claims at most this many tasks for each route that an expert has,
        Knob::new("claim", 4, [1, 2, 4, 8]),
        // and at most its share of those that are left, divided by this.
        Knob::new("portions", 4, [2, 4, 8]),
        // The inputs whose dot products take turns, to hide their latency. Sums of pairs have little.
        Knob::new("interleave", if isa.dot == Dot::Pairs { 1 } else { 4 }, [1, 2, 4, 8]),
    ];
    if layer.matrices().any(|(_, matrix)| matches!(matrix.format.codes, Codes::Codebook(_))) {
        knobs.push(Search::knob(&isa));
    }
    // Each path has the most routes of one pass over an expert, and those from which it takes over.
    for way in Way::all(&key.problem, &isa) {
        let (most, fewest) = way.knob_names();
        let (usual_most, usual_fewest) = way.usual_routes(layer);
        knobs.push(Knob::new(most, usual_most, [usual_most / 2, usual_most, 2 * usual_most]));
        knobs.extend(fewest.map(|name| Knob::new(name, usual_fewest, [6, 12, 24, 48])));
    }
    knobs
}

/// A schedule's values, checked as they are read.
pub struct Choices<'a> {
    knobs: Vec<Knob>,
    schedule: &'a Schedule,
}

impl<'a> Choices<'a> {
    pub fn new(key: &Key, schedule: &'a Schedule) -> Self {
        Self { knobs: knobs(key), schedule }
    }

    /// `least` for a knob that this unit lacks.
    pub fn get(&self, name: &str, least: usize, most: usize) -> Result<usize> {
        if !self.knobs.iter().any(|knob| knob.name == name) {
            return Ok(least);
        }
        match self.schedule.value(&self.knobs, name) {
            value if (least as i64..=most as i64).contains(&value) => Ok(value as usize),
            value => Err(Error::Input(format!("the knob {name} is {value}; it must be {least} to {most}"))),
        }
    }
}
