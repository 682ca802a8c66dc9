//! Weights that the engine hands over.

use std::ffi::{c_char, c_void};

use ftgen::embed::{Settings, layer_config};

use crate::error::{Error, guard};
use crate::{Experts, deliver, given, text};

/// Tensors on their way to an ftgen_experts.
pub struct Handover {
    inner: ftgen::Handover,
    settings: Settings,
}

/// Says why a layer cannot run in a format such as "nvfp4" or "q4_k+q4_k+q6_k", or returns NULL if it can. `layer` is
/// as for ftgen_handover_declare. It reads and compiles nothing.
///
/// # Safety
///
/// The strings end in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_supports(layer: *const c_char, format: *const c_char) -> Option<Box<Error>> {
    guard(|| {
        // SAFETY: the strings end in NUL, and outlive the call.
        let (layer, format) = unsafe { (text(layer)?, text(format)?) };
        layer_config(given(layer, "layer")?)?.supports(given(format, "format")?)
    })
}

/// Begins a hand-over. `config` is the text of a config.json, which declares the layers, or NULL. `options` is as for
/// ftgen_load.
///
/// # Safety
///
/// The strings end in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_handover_begin(
    config: *const c_char,
    options: *const c_char,
    handover: *mut *mut Handover,
) -> Option<Box<Error>> {
    // SAFETY: the strings end in NUL and outlive the call, and `handover` is the caller's place for the result.
    guard(|| unsafe {
        deliver(handover, "handover", || {
            let settings = Settings::parse(text(options)?.unwrap_or("{}"))?;
            Ok(Handover { inner: settings.handover(text(config)?)?, settings })
        })
    })
}

/// Declares a layer, before its tensors. `layer` is a JSON object such as {"hidden": 2048, "intermediate": 768,
/// "experts": 128, "top_k": 8, "activation": "silu"}. It may also have "alpha", "limit", "weight_on_input",
/// "quantization" (a quantization_config), "transposed" and "interleaved".
///
/// # Safety
///
/// The string ends in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_handover_declare(
    handover: Option<&mut Handover>,
    number: usize,
    layer: *const c_char,
) -> Option<Box<Error>> {
    guard(|| {
        // SAFETY: the string ends in NUL, and outlives the call.
        let layer = layer_config(given(unsafe { text(layer) }?, "layer")?)?;
        given(handover, "handover")?.inner.declare(number, &layer)
    })
}

/// Copies a tensor, which the caller may then free. `name` is in any checkpoint's spelling, and a tensor that is not
/// of the routed experts is passed over. `kind` is a safetensors or ggml type, such as "BF16" or "q4_k". `shape` has
/// its outermost dimension first.
///
/// # Safety
///
/// The strings end in NUL, `shape` has `dimensions` elements, and `data` has `bytes` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_handover_push(
    handover: Option<&mut Handover>,
    name: *const c_char,
    kind: *const c_char,
    shape: *const usize,
    dimensions: usize,
    data: *const c_void,
    bytes: usize,
) -> Option<Box<Error>> {
    guard(|| {
        // SAFETY: the strings and the arrays are as the caller says, and outlive the call.
        let (name, kind, shape, data) =
            unsafe { (text(name)?, text(kind)?, array(shape, dimensions), array(data.cast(), bytes)) };
        let (name, kind) = (given(name, "name")?, given(kind, "kind")?);
        given(handover, "handover")?.inner.push(name, kind, given(shape, "shape")?, given(data, "data")?)
    })
}

/// The pointer is null, or has so many elements, which outlive the result.
unsafe fn array<'a, T>(first: *const T, length: usize) -> Option<&'a [T]> {
    if length == 0 {
        return Some(&[]);
    }
    // SAFETY: it is not null, so it has so many.
    (!first.is_null() && std::alloc::Layout::array::<T>(length).is_ok())
        .then(|| unsafe { std::slice::from_raw_parts(first, length) })
}

/// Checks that no tensor is missing, and loads the experts. It frees the hand-over, also when it fails.
///
/// # Safety
///
/// `experts` is the caller's place for the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_handover_finish(
    handover: Option<Box<Handover>>,
    experts: *mut *mut Experts,
) -> Option<Box<Error>> {
    let load = || {
        let Handover { inner, settings } = *given(handover, "handover")?;
        settings.load(&inner.finish()?).map(Experts::new)
    };
    // SAFETY: the place is the caller's.
    guard(|| unsafe { deliver(experts, "experts", load) })
}

/// Gives up a hand-over that has not been finished. NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_handover_free(handover: Option<Box<Handover>>) {
    drop(handover);
}
