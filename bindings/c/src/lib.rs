//! ftgen's C interface. `include/ftgen.h` is generated from it.

mod error;
pub mod growing;
pub mod handover;
pub mod step;

use std::ffi::{CStr, CString, c_char, c_void};

use error::{Error, c_string, guard};
use growing::{Batch, Statistics, newer_members};
use step::Step;

/// A loaded model's expert layers.
pub struct Experts {
    inner: ftgen::Experts,
    report: CString,
}

impl Experts {
    fn new(inner: ftgen::Experts) -> Self {
        Self { inner, report: CString::default() }
    }
}

/// A layer that has experts.
#[repr(C)]
pub struct Layer {
    /// The model's own number for it, which the other calls take.
    pub number: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
}

fn given<T>(argument: Option<T>, name: &str) -> ftgen::Result<T> {
    argument.ok_or_else(|| ftgen::Error::Input(format!("{name} is NULL")))
}

/// # Safety
///
/// The pointer is null, or a NUL-terminated string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> ftgen::Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|error| ftgen::Error::Input(format!("a string is not UTF-8: {error}")))
}

/// Leaves a new object in `place`, or null if making it fails.
///
/// # Safety
///
/// The place is null, or can be written.
unsafe fn deliver<T>(place: *mut *mut T, name: &str, make: impl FnOnce() -> ftgen::Result<T>) -> ftgen::Result<()> {
    given((!place.is_null()).then_some(()), name)?;
    // SAFETY: the place is not null.
    unsafe {
        place.write(std::ptr::null_mut());
        place.write(Box::into_raw(Box::new(make()?)));
    }
    Ok(())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Loads a model: a folder, a file, a hub id or a preset. `options` is NULL or a JSON object, such as
/// {"backend": "hybrid", "bundle": "kernels"}. Without a bundle it generates the kernels, which needs LLVM.
///
/// # Safety
///
/// The strings end in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_load(
    model: *const c_char,
    options: *const c_char,
    experts: *mut *mut Experts,
) -> Option<Box<Error>> {
    // SAFETY: the strings end in NUL and outlive the call, and `experts` is the caller's place for the result.
    guard(|| unsafe {
        deliver(experts, "experts", || {
            ftgen::embed::load(given(text(model)?, "model")?, text(options)?.unwrap_or("{}")).map(Experts::new)
        })
    })
}

/// Stops the threads and frees the weights. No step may still run, and no graph that captured one may be replayed.
/// NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_free(experts: Option<Box<Experts>>) {
    guard(|| {
        drop(experts);
        Ok(())
    });
}

/// How many layers are loaded.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_layer_count(experts: Option<&Experts>) -> usize {
    experts.map_or(0, |experts| experts.inner.layers().len())
}

/// Describes the loaded layer at an index below ftgen_layer_count.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_layer_at(
    experts: Option<&Experts>,
    index: usize,
    layer: Option<&mut Layer>,
) -> Option<Box<Error>> {
    guard(|| {
        let found = given(experts, "experts")?.inner.layers().get(index);
        let found = found.ok_or_else(|| ftgen::Error::Input(format!("no layer has the index {index}")))?;
        let ftgen::Layer { number, hidden, intermediate, experts, top_k, .. } = *found;
        *given(layer, "layer")? = Layer { number, hidden, intermediate, experts, top_k };
        Ok(())
    })
}

/// Runs a step whose arrays are in host memory, on any backend, and returns when `y` is written.
///
/// # Safety
///
/// The arrays have the step's shapes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_forward(
    experts: Option<&mut Experts>,
    layer: usize,
    step: Option<&Step>,
) -> Option<Box<Error>> {
    guard(|| {
        let (experts, step) = (&mut given(experts, "experts")?.inner, given(step, "step")?.arrays()?);
        // SAFETY: the caller's promise.
        unsafe { experts.run(layer, &step.into()) }
    })
}

/// ftgen_forward with strides, and on the engine's threads.
///
/// # Safety
///
/// The batch has the size that it states, and its arrays have its shapes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_run(
    experts: Option<&mut Experts>,
    layer: usize,
    batch: *const Batch,
) -> Option<Box<Error>> {
    // SAFETY: the caller vouches for the batch and its arrays.
    guard(|| unsafe { given(experts, "experts")?.inner.run(layer, &Batch::read(batch)?.step()?) })
}

/// ftgen_submit with strides.
///
/// # Safety
///
/// As for ftgen_submit; the batch has the size that it states.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_start(
    experts: Option<&mut Experts>,
    layer: usize,
    batch: *const Batch,
    stream: *mut c_void,
) -> Option<Box<Error>> {
    // SAFETY: the caller vouches for the batch, its arrays and the stream.
    guard(|| unsafe { given(experts, "experts")?.inner.start(layer, &Batch::read(batch)?.step()?, stream) })
}

/// Starts a step whose arrays are in GPU memory, on a CUDA or HIP stream. Follow it with ftgen_wait; what the caller
/// puts on the stream in between overlaps the CPU's share. Both can be captured in a graph. Steps may come on
/// different streams: each waits for the one before.
///
/// # Safety
///
/// The stream is live, and the arrays have the step's shapes and stay valid until the stream has passed the wait.
/// No replay of a graph overlaps another of the instance's steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_submit(
    experts: Option<&mut Experts>,
    layer: usize,
    step: Option<&Step>,
    stream: *mut c_void,
) -> Option<Box<Error>> {
    guard(|| {
        let (experts, step) = (&mut given(experts, "experts")?.inner, given(step, "step")?.arrays()?);
        // SAFETY: the caller's promise.
        unsafe { experts.submit(layer, &step, stream) }
    })
}

/// Makes the stream wait for the submitted step and complete `y`. It does not block the host.
///
/// # Safety
///
/// The stream is the one on which the step was started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_wait(experts: Option<&mut Experts>, stream: *mut c_void) -> Option<Box<Error>> {
    // SAFETY: the caller's promise.
    guard(|| unsafe { given(experts, "experts")?.inner.wait(stream) })
}

/// Says which experts the next step, which is of this layer, is likely to route to, the likeliest first. The first 32
/// count, and any id is harmless.
///
/// # Safety
///
/// `ids` has `count` elements in host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_prefetch(
    experts: Option<&mut Experts>,
    layer: usize,
    ids: *const i32,
    count: usize,
) -> Option<Box<Error>> {
    guard(|| {
        given((count == 0 || !ids.is_null()).then_some(()), "ids")?;
        // SAFETY: the caller vouches for so many ids, and no layer has more experts than are taken here.
        let ids = (0..count.min(u16::MAX.into())).map(|index| unsafe { ids.add(index).read_unaligned() });
        given(experts, "experts")?.inner.prefetch(layer, &ids.collect::<Vec<_>>())
    })
}

/// ftgen_prefetch for ids in GPU memory, on a stream. It can be captured, and may come between a start and its wait.
///
/// # Safety
///
/// As for ftgen_submit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_start_prefetch(
    experts: Option<&mut Experts>,
    layer: usize,
    ids: step::Array,
    count: usize,
    stream: *mut c_void,
) -> Option<Box<Error>> {
    // SAFETY: the caller's promise.
    guard(|| unsafe { given(experts, "experts")?.inner.start_prefetch(layer, ids.checked()?, count, stream) })
}

/// Reports a fault of the GPU steps that have finished: an id out of range, or a worker that missed its deadline.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_check(experts: Option<&mut Experts>) -> Option<Box<Error>> {
    guard(|| given(experts, "experts")?.inner.check())
}

/// Changes how many experts the GPU cache holds, between steps. Capture graphs again afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_resize_cache(experts: Option<&mut Experts>, slots: usize) -> Option<Box<Error>> {
    guard(|| given(experts, "experts")?.inner.resize_cache(slots))
}

/// Writes how often the GPU cache has seen each expert routed to, as a file for the option "usage".
///
/// # Safety
///
/// The path ends in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_save_usage(experts: Option<&mut Experts>, path: *const c_char) -> Option<Box<Error>> {
    // SAFETY: the caller's promise.
    guard(|| given(experts, "experts")?.inner.save_usage(given(unsafe { text(path) }?, "path")?))
}

/// Gives the backend, tier, threads, cache figures and every fallback as JSON, valid until the next report or
/// ftgen_free.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_report(experts: Option<&mut Experts>, json: Option<&mut *const c_char>) -> Option<Box<Error>> {
    guard(|| {
        let experts = given(experts, "experts")?;
        experts.report = c_string(&ftgen::embed::to_json(&experts.inner.report()?));
        *given(json, "json")? = experts.report.as_ptr();
        Ok(())
    })
}

/// Gives the counters of the report. Members that this library does not know become 0.
///
/// # Safety
///
/// The struct has the size that it states.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ftgen_get_statistics(
    experts: Option<&mut Experts>,
    statistics: *mut Statistics,
) -> Option<Box<Error>> {
    guard(|| {
        let ftgen::Statistics { steps, tokens, hits, misses, fetched, .. } =
            given(experts, "experts")?.inner.statistics()?;
        // SAFETY: the struct has the size that it states, which is at least ours.
        unsafe {
            (*newer_members(statistics, "statistics")?).fill(0);
            statistics.write(Statistics { size: (*statistics).size, steps, tokens, hits, misses, fetched });
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    /// `FTGEN_BLESS=1` rewrites the header.
    #[test]
    fn the_header_is_current() {
        let (folder, mut header) = (env!("CARGO_MANIFEST_DIR"), Vec::new());
        let config = cbindgen::Config::from_root_or_default(folder);
        let builder = cbindgen::Builder::new().with_config(config).with_src(format!("{folder}/src/lib.rs"));
        builder.generate().unwrap().write(&mut header);
        let path = format!("{folder}/include/ftgen.h");
        if std::env::var_os("FTGEN_BLESS").is_some() {
            std::fs::write(&path, &header).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), String::from_utf8(header).unwrap());
    }
}
