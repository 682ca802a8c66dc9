//! All that candle needs of ftgen: a layer's experts as a custom operator.

use std::sync::Mutex;

use candle_core::{CpuStorage, CustomOp3, Error, Layout, Result, Shape, WithDType, bail};

/// Takes `x`, the ids and the weights.
pub struct RoutedExperts<'a> {
    pub experts: &'a Mutex<ftgen::Experts>,
    pub layer: usize,
}

impl CustomOp3 for RoutedExperts<'_> {
    fn name(&self) -> &'static str {
        "ftgen-experts"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        ids: &CpuStorage,
        ids_layout: &Layout,
        weights: &CpuStorage,
        weights_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let step = ftgen::HostStep {
            x: values(x, x_layout)?,
            ids: values(ids, ids_layout)?,
            weights: values(weights, weights_layout)?,
        };
        let mut y = vec![0.0; step.x.len()];
        let mut experts = self.experts.lock().expect("no step has panicked");
        experts.forward(self.layer, &step, &mut y).map_err(Error::wrap)?;
        Ok((CpuStorage::F32(y), x_layout.shape().clone()))
    }
}

fn values<'a, T: WithDType>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [T]> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("the experts need contiguous tensors") };
    Ok(&storage.as_slice()?[start..end])
}
