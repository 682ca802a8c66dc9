//! Recorded routes: a safetensors file whose `ids` are `[tokens, layers, top_k]`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ftgen_formats::limits;
use safetensors::{Dtype, SafeTensors};

pub struct Trace {
    pub tokens: usize,
    pub layers: usize,
    pub top_k: usize,
    /// One more than the highest id.
    pub experts: usize,
    ids: Vec<i32>,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let parse = || Self::parse(&std::fs::read(path)?);
        parse().with_context(|| format!("the trace {}", path.display()))
    }

    fn parse(file: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(file).context("it is no safetensors file")?;
        let ids = file.tensor("ids").ok().context("it has no tensor `ids`")?;
        let &[tokens @ 1..=usize::MAX, layers @ 1..=1024, top_k @ 1..=limits::TOP_K] = ids.shape() else {
            bail!(
                "`ids` has the shape {:?}, not [tokens, 1 to 1024 layers, 1 to {} routes]",
                ids.shape(),
                limits::TOP_K
            );
        };
        let signed = match ids.dtype() {
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => true,
            Dtype::U8 | Dtype::U16 | Dtype::U32 => false,
            other => bail!("`ids` is of type {other}, not of integers"),
        };
        let id = |bytes: &[u8]| {
            let mut wide = [if signed && bytes[bytes.len() - 1] >= 0x80 { 0xff } else { 0 }; 8];
            wide[..bytes.len()].copy_from_slice(bytes);
            let id = i64::from_le_bytes(wide);
            ensure!((-1..limits::EXPERTS as i64).contains(&id), "the expert id {id} is out of range");
            Ok(id as i32)
        };
        let ids: Vec<_> = ids.data().chunks(ids.dtype().bitsize() / 8).map(id).collect::<Result<_>>()?;
        let experts = (ids.iter().fold(-1, |most, &id| id.max(most)) + 1) as usize;
        ensure!(experts > 0, "it routes to no expert");
        Ok(Self { tokens, layers, top_k, experts, ids })
    }

    /// Steps of this many tokens until every token has been used.
    pub fn steps(&self, batch: usize) -> usize {
        self.tokens.div_ceil(batch)
    }

    /// A layer's ids in a step. A batch decodes that many evenly spaced parts of the trace side by side, and the trace
    /// repeats in both tokens and layers.
    pub fn routes(&self, step: usize, layer: usize, batch: usize) -> Vec<i32> {
        let row =
            |sequence: usize| (sequence * self.tokens / batch + step) % self.tokens * self.layers + layer % self.layers;
        (0..batch).flat_map(|sequence| &self.ids[row(sequence) * self.top_k..][..self.top_k]).copied().collect()
    }
}
