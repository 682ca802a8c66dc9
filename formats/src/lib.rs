//! Weight formats as values, and the one packed layout that serves the CPU and the GPU. No I/O.
//!
//! A [`Format`] says how a weight is made of fields. A [`LayerSpec`] gives each projection of a layer its format.
//! [`RecordLayout`] places an expert's fields in one record, and packs and unpacks it without loss.
//!
//! This crate is a part of ftgen. The stable interface is what `ftgen` and `ftgen-runtime` export.

mod array;
mod block;
mod catalog;
mod error;
mod fields;
mod format;
mod ggml;
mod grid;
mod low_rank;
mod pack;
mod record;
mod restore;
mod spec;
mod stored;
mod synthetic;
mod unpack;

pub use array::{Arrangement, Array, ArrayLayout};
pub use block::{BlockLayout, Header, Line, Piece};
pub use error::{FormatError, Result};
pub use fields::{Fields, Source};
pub use format::{Codes, Encoding, Field, Flags, Float, Format, Integer, Role};
pub use ggml::GgmlType;
pub use grid::Grid;
pub use low_rank::LowRank;
pub use record::{MatrixLayout, RecordLayout};
pub use restore::Restorer;
pub use spec::{Activation, Factor, LayerSpec, MatrixSpec, Projection, limits};
pub use stored::{Arrays, Rows, Storage, StoredMatrix};
pub use unpack::Matrix;

/// Rows that are interleaved word by word: one AVX-512 vector, one AMX or tensor-core operand.
pub const TILE_ROWS: usize = 16;
/// Columns that share an activation scale. Every width is a multiple of it.
pub const GRANULE: usize = 32;
/// Columns that share a header. A row's last block may be short.
pub const BLOCK: usize = 256;
/// Bytes of one 32-bit word from each row of a tile.
pub const LINE_BYTES: usize = 4 * TILE_ROWS;
