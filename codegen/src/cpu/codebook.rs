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
    /// Gathers still serve codebooks above [`MOST_PERMUTED_BITS`].
    Permutes,
}

const MOST_PERMUTED_BITS: usize = 10;

/// The context of `codebook.ll.tera`.
#[derive(Serialize)]
pub struct Codebook {
    grid: Vec<i32>,
    /// With [`Search::Loads`], each granule's indices.
    indices: Vec<Program>,
    pub permutes: Option<Permutes>,
    #[serde(skip)]
    pub kind: Grid,
}

impl Search {
    pub const ALL: [Self; 3] = [Self::Loads, Self::Gathers, Self::Permutes];

    pub fn best(isa: &Isa) -> Self {
        Self::ALL[usize::from(isa.has("avx2")) + usize::from(isa.has("avx512vbmi"))]
    }

    pub fn knob(isa: &Isa) -> Knob {
        let best = Self::best(isa) as i64;
        // Most processors that stop at AVX2 gather slowly, by design or since a microcode update.
        let gathers_well = isa.has("avxvnni") || isa.has("avx512f");
        Knob::new("codebook", if gathers_well { best } else { 0 }, 0..=best)
    }
}

impl Codebook {
    /// `table` is the grid's, in the bytes that the dot product takes.
    pub fn new(kind: Grid, table: [i8; 16], matrix: &MatrixLayout, search: Search) -> Self {
        let (format, layout) = (&matrix.spec.format, &matrix.block);
        let granule = |granule| {
            let (mut graph, prefix) = (Graph::default(), format!("g{granule}"));
            let reader = &BlockReader { layout, granule };
            let indices = indices(kind, &mut Decoder { graph: &mut graph, format, layout, reader });
            let mut printer = Printer::new(&graph, &prefix);
            let results = indices.into_iter().map(|index| printer.typed(index, Type::Words)).collect();
            printer.finish(results)
        };
        let permuted = search == Search::Permutes && kind.index_bits() <= MOST_PERMUTED_BITS;
        Self {
            grid: (0..1 << kind.index_bits()).map(|index| kind.entry(index) as i32).collect(),
            indices: (0..GRANULES).filter(|_| search == Search::Loads).map(granule).collect(),
            permutes: permuted.then(|| Permutes::new(kind, table)),
            kind,
        }
    }

    /// The instruction that yields each of a granule's entries.
    pub fn entries(&self, decoder: &mut Decoder, symbol: &str, granule: usize, lanes: usize) -> Vec<(Value, String)> {
        let indices = if self.indices.is_empty() { Vec::new() } else { indices(self.kind, decoder) };
        let load = |(index, place): (&Value, usize)| {
            let instruction = format!("call %words @{symbol}.entries(ptr %indices, i64 {})", 4 * lanes * place);
            (decoder.graph.push(Op::Grid(*index)), instruction)
        };
        indices.iter().zip(granule * indices.len()..).map(load).collect()
    }
}

fn indices(grid: Grid, decoder: &mut Decoder) -> Vec<Value> {
    (0..GRANULE / grid.width()).map(|run| decoder.grid_index(grid, run)).collect()
}
