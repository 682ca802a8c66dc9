//! Weights whose pages are given up for a while, and then come again from the model's file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ftgen_core::disk::digest;
use ftgen_core::os::memory::discard;

use crate::buffers::Memory;
use crate::layer::{Bytes, Layer};
use crate::origin::Origin;
use crate::report;

static WEIGHTS_ARE_LOST: AtomicBool = AtomicBool::new(false);

/// No step may run then, since it would give a wrong answer.
pub fn weights_are_lost() -> bool {
    WEIGHTS_ARE_LOST.load(Ordering::Relaxed)
}

/// The last model has been unloaded.
pub fn forget() {
    WEIGHTS_ARE_LOST.store(false, Ordering::Relaxed);
}

pub struct Vacancy {
    bytes: Bytes,
    /// With the bytes' digest. Mapped pages need none: they come again by themselves.
    origin: Option<(Origin, String)>,
}

/// Gives up so many bytes of the layers' weights, or all those that can be had again.
///
/// # Safety
///
/// Nobody reads the weights until the vacancies are dropped.
pub unsafe fn vacate(layers: &[Arc<Layer>], mut wanted: usize) -> Vec<Vacancy> {
    let mut vacancies = Vec::new();
    for stack in layers.iter().flat_map(|layer| layer.unpacked_stacks()) {
        if wanted == 0 {
            break;
        }
        let bytes = stack.bytes.first(wanted);
        let origin = match stack.memory {
            Memory::MappedFile => None,
            Memory::Allocated => {
                let find = |buffer| Origin::of(buffer, &stack.name, bytes.as_ref());
                let Some(origin) = stack.buffer.and_then(find) else { continue };
                Some((origin, digest(bytes.as_ref())))
            }
            Memory::Lent => continue,
        };
        // SAFETY: the caller's promise.
        unsafe { discard(bytes.as_ref()) };
        wanted -= bytes.as_ref().len();
        vacancies.push(Vacancy { bytes, origin });
    }
    vacancies
}

impl Drop for Vacancy {
    fn drop(&mut self) {
        let Some((origin, expected)) = &self.origin else { return };
        // SAFETY: the memory is allocated, and has no reader until we return.
        let bytes = unsafe { self.bytes.for_writing() };
        if origin.read(bytes).is_err() || digest(bytes) != *expected {
            WEIGHTS_ARE_LOST.store(true, Ordering::Relaxed);
            report::note("the model's file has changed or become unreadable during loading; load it again".into());
        }
    }
}
