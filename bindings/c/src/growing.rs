//! The structs that later releases may add members to. Each begins with its own size, as its user compiled it.

use std::ffi::c_void;

use ftgen::Team;

use crate::step::Step;

/// One of a parallel-for's calls.
pub type Job = unsafe extern "C" fn(argument: *mut c_void);

/// Calls `job(argument)` up to `threads` times, each on a thread with 2 MiB of free stack, and returns when the calls
/// have. They need not run at the same time. Each thread is left as it was found.
pub type ParallelFor =
    Option<unsafe extern "C" fn(context: *mut c_void, threads: usize, job: Job, argument: *mut c_void)>;

/// One batch for one layer. Zero it, then set `size` to its sizeof and the members that you need.
#[repr(C)]
pub struct Batch {
    pub size: usize,
    /// The arrays. `y` may be `x` itself, and in host memory it may overlap the inputs in any way.
    pub step: Step,
    /// Elements from one token's ids to the next one's; 0 stands for top_k.
    pub ids_stride: usize,
    /// The same for the weights.
    pub weights_stride: usize,
    /// On the cpu backend, how many threads take part; 0 stands for the instance's number.
    pub threads: usize,
    /// On the cpu backend, the engine's threads in place of the instance's, or NULL.
    pub parallel_for: ParallelFor,
    /// The first argument of `parallel_for`.
    pub context: *mut c_void,
}

/// What an instance has done so far. Set `size` to its sizeof. An expert counts once in a step.
#[repr(C)]
pub struct Statistics {
    pub size: usize,
    /// The calls that have been served, and their tokens.
    pub steps: u64,
    pub tokens: u64,
    /// Routed experts that the GPU cache held, that it lacked, and that it lacked and fetched.
    pub hits: u64,
    pub misses: u64,
    pub fetched: u64,
}

/// The bytes past `T` in a struct of a newer header.
///
/// # Safety
///
/// The pointer is null, or names a struct that begins with its size.
pub(crate) unsafe fn newer_members<T>(pointer: *const T, name: &str) -> ftgen::Result<*mut [u8]> {
    // SAFETY: the first member is there in every version.
    let size = *crate::given(unsafe { pointer.cast::<usize>().as_ref() }, name)?;
    let too_small = || ftgen::Error::Input(format!("the size of {name} is {size}; set it to its sizeof"));
    let extra = size.checked_sub(size_of::<T>()).ok_or_else(too_small)?;
    Ok(std::ptr::slice_from_raw_parts_mut(pointer.wrapping_add(1).cast_mut().cast(), extra))
}

impl Batch {
    /// # Safety
    ///
    /// The pointer is null, or names a struct of the size that it states, which outlives the result.
    pub(crate) unsafe fn read<'a>(pointer: *const Self) -> ftgen::Result<&'a Self> {
        // SAFETY: the struct has the size that it states, which is at least ours.
        unsafe {
            if (*newer_members(pointer, "batch")?).iter().any(|&byte| byte != 0) {
                return Err(ftgen::Error::Input("the batch sets a member that this library is too old to know".into()));
            }
            Ok(&*pointer)
        }
    }

    pub(crate) fn step(&self) -> ftgen::Result<ftgen::Step<'_>> {
        let mut step = ftgen::Step::from(self.step.arrays()?);
        let given = |value: usize| (value != 0).then_some(value);
        step.ids_stride = given(self.ids_stride).unwrap_or(step.top_k);
        step.weights_stride = given(self.weights_stride).unwrap_or(step.top_k);
        step.threads.count = given(self.threads);
        step.threads.team = self.parallel_for.map(|_| self as &dyn Team);
        Ok(step)
    }
}

// SAFETY: a batch is only read, and its parallel-for is called on the thread that passed it.
unsafe impl Sync for Batch {}

impl Team for Batch {
    fn run(&self, threads: usize, mut job: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn enter(job: *mut c_void) {
            // SAFETY: it points to `job`, which outlives the parallel-for.
            unsafe { (*job.cast::<&(dyn Fn() + Sync)>())() }
        }
        if let Some(parallel_for) = self.parallel_for {
            // SAFETY: the engine's function returns when its calls have, and the job is `Sync`.
            unsafe { parallel_for(self.context, threads, enter, (&raw mut job).cast()) }
        }
    }
}
