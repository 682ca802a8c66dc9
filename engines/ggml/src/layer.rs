//! One layer's tensors in llama.cpp's memory: packing them, giving their pages back, and restoring them.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ftgen::{Error, Handover, LayerConfig, MemoryTensor, Model, Result};
use ftgen_core::os::memory::{discard, is_locked, lock_in_ram};
use ftgen_core::workers;
use ftgen_formats::{Activation, LayerSpec, Projection, RecordLayout, Restorer};
use ftgen_runtime::store::Records;
use rayon::prelude::*;

use crate::block::{Block, Product};
use crate::buffers::{Memory, memory_of};
use crate::ggml::{Buffer, Node};
use crate::{lock, report};

/// A tensor's bytes, which stay where they are until its buffer is freed. The layer is forgotten before that.
#[derive(Clone, Copy)]
pub struct Bytes {
    address: usize,
    length: usize,
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer is alive, and whoever writes it has no readers meanwhile.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

impl Bytes {
    fn of(tensor: Node) -> Self {
        Self { address: tensor.data.get() as usize, length: tensor.bytes() }
    }

    fn share(self, expert: usize, experts: usize) -> Self {
        let length = self.length / experts;
        Self { address: self.address + expert * length, length }
    }

    pub fn first(self, most: usize) -> Self {
        Self { length: self.length.min(most), ..self }
    }

    /// # Safety
    ///
    /// The memory is allocated, and nobody else uses these bytes meanwhile.
    pub unsafe fn for_writing<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.length) }
    }
}

/// The weights of one product.
pub struct Stack {
    pub name: String,
    pub buffer: Option<Buffer>,
    pub bytes: Bytes,
    pub memory: Memory,
    /// By `--mlock`, when the model was loaded.
    was_locked: bool,
    /// The matrices that each expert has in it, in their order.
    projections: &'static [Projection],
}

pub struct Layer {
    /// Of its down weights.
    pub name: String,
    /// The tensors' ids and the function, by which a block is known to be this layer's.
    tensors: Vec<usize>,
    activation: Activation,
    addresses: Vec<usize>,
    pub buffers: Vec<Buffer>,
    stacks: Vec<Stack>,
    /// It has this layer alone, as number 0.
    model: Model,
    packed: Mutex<Option<Packed>>,
}

/// A layer's records, from its packing until it is left to ggml.
struct Packed {
    records: Arc<Records>,
    /// Whether llama.cpp's copy is whole again.
    is_restored: bool,
}

/// Of all the layers' experts, once they are packed.
pub fn record_bytes<'a>(layers: impl IntoIterator<Item = &'a Arc<Layer>>) -> u64 {
    layers.into_iter().map(|layer| (layer.spec().experts * RecordLayout::new(layer.spec()).bytes) as u64).sum()
}

fn tensors_of(block: &Block) -> impl Iterator<Item = (&'static str, &'static str, Node)> {
    block.products.iter().flat_map(|&(role, product)| {
        let tensors = [("weight", Some(product.weights)), ("scale", product.scale), ("bias", product.bias)];
        tensors.into_iter().filter_map(move |(suffix, tensor)| Some((role, suffix, tensor?)))
    })
}

impl Layer {
    /// Reads no weights.
    pub fn new(block: &Block) -> Result<Self> {
        let ([intermediate, hidden, experts, _], activation) = (block.down().shape, block.activation);
        let mut config = LayerConfig::new(hidden, intermediate, experts, block.top_k);
        (config.activation, config.limit) = (activation.name().into(), activation.limit());
        match activation {
            Activation::GptOss { alpha, .. } => config.alpha = Some(alpha),
            Activation::SoftCapped { gate_cap, up_cap } => config.caps = Some((gate_cap, up_cap.unwrap_or(0.0))),
            _ => {}
        }
        let mut handover = Handover::new();
        handover.declare(0, &config)?;
        for (role, suffix, tensor) in tensors_of(block) {
            if !tensor.is_contiguous() {
                return Err(Error::Model(format!("{} is not contiguous", tensor.name())));
            }
            let dimensions =
                [("weight", 3), ("bias", 2)].iter().find(|(own, _)| *own == suffix).map_or(1, |(_, count)| *count);
            let shape: Vec<_> = tensor.shape[..dimensions].iter().rev().copied().collect();
            let name = format!("blk.0.ffn_{role}_exps.{suffix}");
            handover.push_tensor(MemoryTensor::new(&name, tensor.kind(), &shape, Bytes::of(tensor)))?;
        }
        let stack = |&(role, product): &(&str, Product)| Stack {
            name: product.weights.name().to_owned(),
            buffer: product.weights.buffer(),
            bytes: Bytes::of(product.weights),
            memory: product.weights.buffer().map_or(Memory::Lent, memory_of),
            was_locked: is_locked(Bytes::of(product.weights).as_ref()),
            projections: match role {
                "gate" => &[Projection::Gate],
                "up" => &[Projection::Up],
                "down" => &[Projection::Down],
                _ => &[Projection::Gate, Projection::Up],
            },
        };
        Ok(Self {
            name: block.down().name().to_owned(),
            tensors: tensors_of(block).map(|(.., tensor)| tensor.id()).collect(),
            activation,
            addresses: tensors_of(block).map(|(.., tensor)| tensor.data.get().addr()).collect(),
            buffers: tensors_of(block).filter_map(|(.., tensor)| tensor.buffer()).collect(),
            stacks: block.products.iter().map(stack).collect(),
            model: handover.finish()?,
            packed: Mutex::new(None),
        })
    }

    pub fn spec(&self) -> &LayerSpec {
        &self.model.checkpoint.layers()[0].spec
    }

    /// Where each of its tensors begins.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.addresses.iter().copied()
    }

    pub fn write_packed(&self, path: &Path) -> Result<()> {
        Ok(self.model.checkpoint.write_packed(path, &|_| {}).map(drop)?)
    }

    pub fn give_mapped_pages_back(&self) {
        for stack in self.stacks.iter().filter(|stack| stack.memory == Memory::MappedFile) {
            // SAFETY: the pages come again from their file.
            unsafe { discard(stack.bytes.as_ref()) };
        }
    }

    /// None once packing has given their pages back.
    pub fn unpacked_stacks(&self) -> &[Stack] {
        if lock(&self.packed).is_some() { &[] } else { &self.stacks }
    }

    pub fn is_computed_by(&self, block: &Block) -> bool {
        block.activation == self.activation
            && tensors_of(block).map(|(.., tensor)| tensor.id()).eq(self.tensors.iter().copied())
    }

    /// What packing adds to the memory that cannot be reclaimed.
    pub fn added_bytes(&self) -> u64 {
        let is_reclaimable = |stack: &Stack| stack.memory == Memory::MappedFile && !stack.was_locked;
        let frees_nothing = |stack: &&Stack| is_reclaimable(stack) || stack.memory == Memory::Lent;
        self.unpacked_stacks().iter().filter(frees_nothing).map(|stack| stack.bytes.length as u64).sum()
    }

    /// Each expert's pages go as soon as it is packed, so the peak is hardly more than one copy.
    pub fn pack(&self, numa_nodes: &[usize]) -> Result<Arc<Records>> {
        let (spec, mut kept) = (self.spec(), lock(&self.packed));
        if let Some(Packed { records, .. }) = &*kept {
            return Ok(records.clone());
        }
        let given_up = || self.stacks.iter().filter(|stack| stack.memory != Memory::Lent);
        let packed: Vec<_> = (0..spec.experts).map(|_| AtomicBool::new(false)).collect();
        let refusal = Mutex::new(None);
        // A refusal must not lose the records that have been packed by then.
        let records = Records::build_on(numa_nodes, spec, 0..spec.experts, |expert, record| {
            match self.model.checkpoint.pack_expert(0, expert, record) {
                Ok(()) => packed[expert].store(true, Ordering::Relaxed),
                Err(error) => {
                    *lock(&refusal) = Some(error);
                    return Ok(());
                }
            }
            for stack in given_up() {
                // SAFETY: the pages come again from their file, or from the record before anybody reads them.
                unsafe { discard(stack.bytes.share(expert, spec.experts).as_ref()) };
            }
            Ok(())
        })?;
        if let Some(error) = lock(&refusal).take() {
            self.restore_and_free(records, |expert| packed[expert].load(Ordering::Relaxed));
            return Err(error.into());
        }
        // SAFETY: as for the shares. This takes the pages between them, and those that a neighbour's read mapped again.
        let freed = given_up().filter(|stack| unsafe { discard(stack.bytes.as_ref()) }).count();
        if freed < self.stacks.len() {
            report::note("some experts are in memory twice, since the program's own copy cannot be given back".into());
        }
        if self.stacks.iter().any(|stack| stack.was_locked)
            && let Err(error) = lock_in_ram(records.bytes())
        {
            report::note(format!("some experts cannot be locked in RAM: {error}"));
        }
        Ok(kept.insert(Packed { records: Arc::new(records), is_restored: false }).records.clone())
    }

    /// Brings llama.cpp's copy back, for good.
    pub fn restore(&self) {
        if let Some(packed) = lock(&self.packed).as_mut().filter(|packed| !packed.is_restored) {
            self.restore_from(&packed.records, |_| true, |_| {});
            packed.is_restored = true;
        }
    }

    /// The same, and lets go of the records.
    pub fn leave_to_ggml(&self) {
        let mut packed = lock(&self.packed);
        let Some(Packed { records, is_restored: false }) = packed.take() else { return };
        match Arc::try_unwrap(records) {
            Ok(records) => self.restore_and_free(records, |_| true),
            // Another context is in the middle of a step, and frees them after it.
            Err(records) => self.restore_from(&records, |_| true, |_| {}),
        }
    }

    /// Each record's pages go as soon as it is restored, so the peak is hardly more than one copy.
    fn restore_and_free(&self, records: Records, is_packed: impl Fn(usize) -> bool + Sync) {
        // SAFETY: the records are ours alone, and this one is not read again.
        self.restore_from(&records, is_packed, |record| _ = unsafe { discard(record) });
    }

    fn restore_from(&self, records: &Records, is_packed: impl Fn(usize) -> bool + Sync, done: impl Fn(&[u8]) + Sync) {
        let (experts, mut parts) = (records.spec.experts, Vec::new());
        for stack in self.stacks.iter().filter(|stack| stack.memory == Memory::Allocated) {
            for (part, &projection) in stack.projections.iter().enumerate() {
                let matrix = records.layout.matrix(projection).expect("the layer has its stacks' matrices");
                parts.push((stack, part, Restorer::new(matrix)));
            }
        }
        let restore = |expert: usize| {
            for (stack, part, restorer) in &parts {
                let stored = stack.bytes.share(expert, experts).share(*part, stack.projections.len());
                // SAFETY: the memory is allocated and sealed, so its readers wait for this, and shares are apart.
                restorer.restore(records.record(expert), unsafe { stored.for_writing() });
            }
            done(records.record(expert));
        };
        workers::run(|| (0..experts).into_par_iter().filter(|&expert| is_packed(expert)).for_each(restore));
    }
}
