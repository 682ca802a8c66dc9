//! The packed file.

use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

/// A layer's records, one after another from a page boundary, in a read-only mapping that processes share.
#[derive(Clone, Debug)]
pub struct MappedLayer {
    file: Arc<Mmap>,
    range: Range<usize>,
}

impl std::ops::Deref for MappedLayer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }
}
