//! How a tier finds a codebook's entries.

use ftgen_formats::{GRANULE, Grid, MatrixLayout};
use serde::Serialize;

use super::isa::Isa;
use super::permute::Permutes;
use super::print::{Printer, Program, Type};
use super::walk::GRANULES;
use crate::Knob;
use crate::graph::{BlockReader, Decoder, Graph, Op, Value};

/// Each needs more of the processor than the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Search {
    Loads,
    Gathers,
    /// Of 64 entries each.
    Permutes,
    /// Of 128. AMD's processors take no longer for these, and Intel's over twice as long.
    WidePermutes,
}

/// The context of `codebook.ll.tera`.
#[derive(Serialize)]
pub struct Codebook {
    grid: Vec<i32>,
    /// What is written out for each granule before its block is decoded: its indices, or what permutes have found.
    prepared: Vec<Program>,
    loads: bool,
    pub permutes: Option<Permutes>,
    #[serde(skip)]
    kind: Grid,
}

impl Search {
    pub const ALL: [Self; 4] = [Self::Loads, Self::Gathers, Self::Permutes, Self::WidePermutes];

    pub fn best(isa: &Isa) -> Self {
        if isa.has("avx512vbmi") { Self::WidePermutes } else { Self::ALL[usize::from(isa.has("avx2"))] }
    }

    pub fn knob(isa: &Isa) -> Knob {
        let best = Self::best(isa);
        let usual = match best {
            // Most processors that stop at AVX2 gather slowly, by design or since a microcode update.
            Self::Gathers if !isa.has("avxvnni") && !isa.has("avx512f") => Self::Loads,
            // Of the processors with these permutes, Intel's have AMX.
            Self::WidePermutes if isa.has("amx_int8") => Self::Permutes,
            _ => best,
        };
        Knob::new("codebook", usual as i64, 0..=best as i64)
    }

    /// The entries that each of its permutes searches, if it has any for this grid.
    fn span(self, grid: Grid) -> Option<usize> {
        match self {
            // Past 16 of them, Intel's gathers are faster.
            Self::Permutes if grid.index_bits() <= 10 => Some(64),
            Self::WidePermutes => Some(128),
            _ => None,
        }
    }
}

impl Codebook {
    /// `table` is the grid's, in the bytes that the dot product takes.
    pub fn new(kind: Grid, table: [i8; 16], matrix: &MatrixLayout, symbol: &str, search: Search) -> Self {
        let (format, layout) = (&matrix.spec.format, &matrix.block);
        let permutes = search.span(kind).map(|span| Permutes::new(kind, table, span));
        let prepare = |granule| {
            let (mut graph, prefix) = (Graph::default(), format!("g{granule}"));
            let decoder = &mut Decoder { graph: &mut graph, format, layout, reader: &BlockReader { layout, granule } };
            let values = match &permutes {
                Some(permutes) => permutes.arguments(kind, decoder),
                None => indices(kind, decoder),
            };
            let mut printer = Printer::new(&graph, &prefix);
            let mut results: Vec<_> = values.into_iter().map(|value| printer.typed(value, Type::Words)).collect();
            if permutes.is_some() {
                results = Permutes::search(&mut printer, symbol, &results);
            }
            printer.finish(results)
        };
        let is_prepared = search == Search::Loads || permutes.is_some();
        Self {
            grid: (0..1 << kind.index_bits()).map(|index| kind.entry(index) as i32).collect(),
            prepared: (0..GRANULES).filter(|_| is_prepared).map(prepare).collect(),
            loads: search == Search::Loads,
            permutes,
            kind,
        }
    }

    /// With [`Search::Loads`], the instruction that yields each of a granule's entries.
    pub fn entries(&self, decoder: &mut Decoder, symbol: &str, granule: usize, lanes: usize) -> Vec<(Value, String)> {
        let indices = if self.loads { indices(self.kind, decoder) } else { Vec::new() };
        let load = |(index, place): (&Value, usize)| {
            let instruction = format!("call %words @{symbol}.entries(ptr %prepared, i64 {})", 4 * lanes * place);
            (decoder.graph.push(Op::Grid(*index)), instruction)
        };
        indices.iter().zip(granule * indices.len()..).map(load).collect()
    }
}

fn indices(grid: Grid, decoder: &mut Decoder) -> Vec<Value> {
    (0..GRANULE / grid.width()).map(|run| decoder.grid_index(grid, run)).collect()
}
