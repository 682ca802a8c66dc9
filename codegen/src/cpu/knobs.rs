//! The CPU's schedule.

use ftgen_formats::Codes;

use super::codebook::Search;
use super::isa::{Dot, Isa};
use super::path::Method;
use crate::graph::Decoder;
use crate::{Key, Knob};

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
    let methods = Method::all(&key.problem, &isa);
    if methods.contains(&Method::Blocked) {
        // The inputs that meet two vectors of rows at a time. Each takes four registers, or six with two groups.
        let has_32_registers = isa.has("avx512f") || isa.has("neon");
        let strip = match (has_32_registers, Decoder::groups(&layer.up.format)) {
            // The matrix instruction takes them in pairs.
            _ if isa.has("i8mm") => 4,
            (true, 1) => 4,
            (true, _) | (false, 1) => 3,
            (false, _) => 2,
        };
        knobs.push(Knob::new("strip", strip, [2, 3, 4, 6]));
    }
    // Each path has the most routes of one pass over an expert, and those from which it takes over.
    for method in methods {
        let (most, fewest) = method.knob_names();
        let (usual_most, usual_fewest) = method.usual_routes(layer);
        knobs.push(Knob::new(most, usual_most, [usual_most / 2, usual_most, 2 * usual_most]));
        knobs.extend(fewest.map(|name| Knob::new(name, usual_fewest, [6, 12, 24, 48])));
    }
    knobs
}
