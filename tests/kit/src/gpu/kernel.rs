//! GPU source compiled for this CPU, on top of the headers in `shim/`.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Once, OnceLock};
use std::thread::Scope;

use ftgen_runtime::gpu::driver::{Launch, Target, Vendor};
use libloading::Library;

use super::memory::Pages;
use super::native;

/// Compiles `source` as `target` would see it. `FTGEN_EMULATOR_FLAGS` adds to g++'s flags, say `-g`.
pub fn compile(source: &str, target: &Target) -> Result<&'static Library, String> {
    let (vendor, macros) = match target.vendor {
        Vendor::Cuda => (include_str!("shim/cuda.h"), format!("-D__CUDA_ARCH__={}0", target.sm)),
        Vendor::Hip => (include_str!("shim/hip.h"), format!("-D__GFX{}__ -D__{}__", target.gfx, target.name)),
    };
    let exports: String = kernel_names(source).map(|name| format!("EXPORT_KERNEL({name})\n")).collect();
    let text = [include_str!("shim/fibers.h"), include_str!("shim/language.h"), vendor, source, &exports].join("\n");
    let flags = [
        "-O1 -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-exceptions -fvisibility=hidden",
        "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error",
        if cfg!(target_arch = "x86_64") { "-march=x86-64-v3" } else { "" },
        &macros,
        &std::env::var("FTGEN_EMULATOR_FLAGS").unwrap_or_default(),
    ];
    let path = native::library(&text, &flags.join(" ").split_whitespace().map(String::from).collect::<Vec<_>>())?;
    // SAFETY: the library has no initializers. It stays loaded, as threads keep its shared memory.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }.map_err(|error| error.to_string())?)))
}

/// The name after `void` in each declaration that opens a line with `KERNEL(`.
fn kernel_names(source: &str) -> impl Iterator<Item = &str> {
    source.split("\nKERNEL(").skip(1).filter_map(|rest| Some(rest.split_once("void")?.1.split_once('(')?.0.trim()))
}

#[repr(C)]
struct Order {
    grid: [u32; 3],
    block: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    arguments: *const u128,
    workspace: *mut u8,
    stalled: extern "C" fn(*const c_void),
    context: *const c_void,
}

#[derive(Clone)]
pub struct Kernel {
    pub name: String,
    pub argument_bytes: usize,
    workspace_bytes: usize,
    run_block: unsafe extern "C" fn(*const Order) -> *const c_char,
}

thread_local! {
    static WORKSPACE: RefCell<Option<Pages>> = const { RefCell::new(None) };
    static RUNNING: Cell<Option<(*const str, [u32; 3])>> = const { Cell::new(None) };
}

impl Kernel {
    pub fn find(library: &'static Library, name: &str) -> Option<Self> {
        // SAFETY: `EXPORT_KERNEL` gives the symbols these types.
        unsafe {
            let size = |symbol: String| Some(**library.get::<*const usize>(symbol).ok()?);
            Some(Self {
                name: name.into(),
                argument_bytes: size(format!("emulated_bytes_{name}"))?,
                workspace_bytes: size("emulated_workspace_bytes".into())?,
                run_block: *library.get(format!("emulated_run_{name}")).ok()?,
            })
        }
    }

    /// Runs the blocks in turn. One that spins for long gets the next started on another thread.
    pub fn run(&self, shape: Launch, arguments: &[u128]) -> Result<(), String> {
        report_crashes();
        let run = Run { kernel: self, shape, arguments, next: AtomicU64::new(0), failure: OnceLock::new() };
        std::thread::scope(|scope| run.take_blocks(scope));
        run.failure.into_inner().map_or(Ok(()), Err)
    }
}

struct Run<'a> {
    kernel: &'a Kernel,
    shape: Launch,
    arguments: &'a [u128],
    next: AtomicU64,
    failure: OnceLock<String>,
}

impl Run<'_> {
    fn take_blocks<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        extern "C" fn stalled(context: *const c_void) {
            // SAFETY: the context is `helper` below, which outlives the block.
            unsafe { (*context.cast::<&dyn Fn()>())() }
        }
        let [x, y, z] = self.shape.grid.map(u64::from);
        let helper: &dyn Fn() = &|| {
            if self.next.load(Ordering::Relaxed) < x * y * z {
                scope.spawn(|| self.take_blocks(scope));
            }
        };
        let workspace = WORKSPACE
            .with_borrow_mut(|pages| pages.get_or_insert_with(|| Pages::new(self.kernel.workspace_bytes)).start());
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= x * y * z || self.failure.get().is_some() {
                return;
            }
            let block = [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32);
            let Launch { grid, threads, shared_bytes, .. } = self.shape;
            let (arguments, context) = (self.arguments.as_ptr(), std::ptr::from_ref(&helper).cast());
            let order = Order { grid, block, threads, shared_bytes, arguments, workspace, stalled, context };
            RUNNING.set(Some((self.kernel.name.as_str(), block)));
            // SAFETY: the workspace is this thread's, and the launch's caller vouches for the arguments.
            let failure = unsafe { (self.kernel.run_block)(&order) };
            RUNNING.set(None);
            if !failure.is_null() {
                // SAFETY: the shim returns a string literal.
                let reason = unsafe { CStr::from_ptr(failure) }.to_string_lossy();
                self.failure.get_or_init(|| format!("block {block:?} of {}: {reason}", self.kernel.name));
            }
        }
    }
}

/// Names the kernel that touches a guard page or trips a check, before the signal ends the process.
fn report_crashes() {
    extern "C" fn report(signal: i32) {
        if let Some((name, block)) = RUNNING.get() {
            let fault = match signal {
                libc::SIGSEGV => "an access outside its buffers",
                _ => "a misaligned access, an index outside an array, or a trap",
            };
            // SAFETY: the name outlives the block that is running.
            let message = format!("\nblock {block:?} of the emulated kernel {}: {fault}\n", unsafe { &*name });
            // SAFETY: the pointer and length are the message's.
            unsafe { libc::write(2, message.as_ptr().cast(), message.len()) };
        }
        // SAFETY: with the default action back, returning repeats the fault and ends the process.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        for signal in [libc::SIGSEGV, libc::SIGILL, libc::SIGTRAP] {
            // SAFETY: the handler has the type that `signal` expects.
            unsafe { libc::signal(signal, report as *const () as usize) };
        }
    });
}
