//! Recorded routes: a safetensors file whose `ids` are `[tokens, layers, top_k]`. Its `guess`, if it has one,
//! is `[tokens, layers, any]`: the experts that were expected a layer earlier, the likeliest first.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ftgen_formats::limits;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub struct Trace {
    pub tokens: usize,
    pub layers: usize,
    pub top_k: usize,
    /// One more than the highest id.
    pub experts: usize,
    /// Whether a batch is one sequence's next tokens, as when drafts are checked, rather than several sequences.
    pub drafts: bool,
    ids: Vec<i32>,
    /// Empty if the file has none that fit its `ids`.
    guesses: Vec<i32>,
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
        let fits = |guess: &TensorView| matches!(guess.shape(), [own @ .., _] if own == [tokens, layers]);
        // Only some commands need guesses, so the others accept a file whatever those are.
        let guesses = file.tensor("guess").ok().filter(fits).and_then(|guess| expert_ids(&guess).ok());
        let (ids, guesses) = (expert_ids(&ids)?, guesses.unwrap_or_default());
        let experts = (ids.iter().fold(-1, |most, &id| id.max(most)) + 1) as usize;
        ensure!(experts > 0, "it routes to no expert");
        Ok(Self { tokens, layers, top_k, experts, drafts: false, ids, guesses })
    }

    /// Steps of this many tokens until every token has been used.
    pub fn steps(&self, batch: usize) -> usize {
        self.tokens.div_ceil(batch)
    }

    /// A layer's ids in a step. The trace repeats in both tokens and layers.
    pub fn routes(&self, step: usize, layer: usize, batch: usize) -> Vec<i32> {
        self.rows(step, layer, batch).flat_map(|row| &self.ids[row * self.top_k..][..self.top_k]).copied().collect()
    }

    pub fn has_guesses(&self) -> bool {
        !self.guesses.is_empty()
    }

    /// What was expected of that step: each token's best guess, then each one's second, and so on.
    pub fn guesses(&self, step: usize, layer: usize, batch: usize) -> impl Iterator<Item = i32> {
        let width = self.guesses.len() / (self.tokens * self.layers);
        (0..width).flat_map(move |rank| self.rows(step, layer, batch).map(move |row| self.guesses[row * width + rank]))
    }

    /// The share of the routes that were guessed, where there are guesses.
    pub fn recall(&self) -> f64 {
        let rows =
            self.ids.chunks(self.top_k).zip(self.guesses.chunks(self.guesses.len() / (self.tokens * self.layers)));
        let guessed = rows.filter(|(_, guesses)| guesses[0] >= 0);
        let recalled: Vec<_> = guessed.flat_map(|(ids, guesses)| ids.iter().map(|id| guesses.contains(id))).collect();
        recalled.iter().filter(|&&recalled| recalled).count() as f64 / recalled.len().max(1) as f64
    }

    /// Several sequences are evenly spaced parts of the trace.
    fn rows(&self, step: usize, layer: usize, batch: usize) -> impl Iterator<Item = usize> {
        let token = move |place| if self.drafts { step * batch + place } else { place * self.tokens / batch + step };
        (0..batch).map(move |place| token(place) % self.tokens * self.layers + layer % self.layers)
    }
}

fn expert_ids(ids: &TensorView) -> Result<Vec<i32>> {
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
    ids.data().chunks(ids.dtype().bitsize() / 8).map(id).collect()
}
