//! Host memory for weights and workspaces.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

use crate::{Error, Result};

/// Zeroed, page-aligned memory, in huge pages where the system grants them.
pub struct HostMemory(MmapMut);

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes)
            .map_err(|error| Error::Memory(format!("cannot allocate {bytes} bytes of host memory: {error}")))?;
        let _ = map.advise(Advice::HugePage);
        Ok(Self(map))
    }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
