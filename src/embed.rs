//! What the C and Python interfaces and `ftgen run` share: options as JSON, and host arrays of any element type.

use std::path::PathBuf;

pub use ftgen_runtime::step::{floats, ids};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde_json::{Map, Value};

use crate::{Bundle, DeviceArray, DeviceStep, Dtype, Error, Experts, HostStep, Model, ModelOptions, Options, Result};

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports have only plain data")
}

/// The type with this number.
pub fn dtype(number: u32) -> Result<Dtype> {
    let all = [Dtype::F32, Dtype::F16, Dtype::Bf16, Dtype::I32, Dtype::I64];
    all.into_iter().find(|&dtype| dtype as u32 == number).ok_or_else(|| Error::Input(format!("{number} is no dtype")))
}

/// `options` is one JSON object with the members of [`ModelOptions`] and [`Options`], and `bundle`, a folder.
pub fn load(model: &str, options: &str) -> Result<Experts> {
    let bad = |error| Error::Input(format!("options: {error}"));
    let mut given: Map<String, Value> = serde_json::from_str(options).map_err(bad)?;
    let bundle: Option<PathBuf> = serde_json::from_value(given.remove("bundle").unwrap_or_default()).map_err(bad)?;
    let model_members = serde_json::to_value(ModelOptions::default()).map_err(bad)?;
    let (for_model, for_run) = given.into_iter().partition(|(name, _)| model_members.get(name).is_some());
    let options: Options = serde_json::from_value(Value::Object(for_run)).map_err(bad)?;
    let model = Model::open_with(model, &serde_json::from_value(Value::Object(for_model)).map_err(bad)?)?;
    match bundle {
        Some(folder) => Experts::load(&model, &Bundle::open(folder)?, &options),
        None => crate::load(&model, &options),
    }
}

/// Runs a step whose addresses are in host memory.
///
/// # Safety
///
/// The arrays have the step's shapes, nothing else writes them meanwhile, and `y` overlaps no other.
pub unsafe fn forward_host(experts: &mut Experts, layer: usize, step: &DeviceStep) -> Result<()> {
    step.check_aligned(1)?;
    let crate::Layer { hidden, experts: limit, .. } = *experts.layer(layer)?;
    if step.tokens == 0 {
        return Ok(());
    }
    let (values, routes) = (step.tokens * hidden, step.tokens * step.top_k);
    let bytes = |array: DeviceArray, count: usize| match count {
        0 => &[][..],
        // SAFETY: the caller's promise; the address is not null.
        _ => unsafe { std::slice::from_raw_parts(array.address as *const u8, count * array.dtype.bytes()) },
    };
    let x = floats(bytes(step.x, values), step.x.dtype);
    let weights = floats(bytes(step.weights, routes), step.weights.dtype);
    let ids = ids(bytes(step.ids, routes), step.ids.dtype, step.top_k, limit)?;
    let host = HostStep { x: &x, ids: &ids, weights: &weights };
    // SAFETY: the caller's promise; the address is not null.
    let y = unsafe { std::slice::from_raw_parts_mut(step.y.address as *mut u8, values * step.y.dtype.bytes()) };
    if step.y.dtype == Dtype::F32 {
        return experts.forward(layer, &host, bytemuck::cast_slice_mut(y));
    }
    let mut wide = vec![0.0; values];
    experts.forward(layer, &host, &mut wide)?;
    match step.y.dtype {
        Dtype::F16 => bytemuck::cast_slice_mut::<_, f16>(y).convert_from_f32_slice(&wide),
        _ => bytemuck::cast_slice_mut::<_, bf16>(y).convert_from_f32_slice(&wide),
    }
    Ok(())
}
