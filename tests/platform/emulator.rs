//! The emulator notices the mistakes that other tests count on it to notice.

use ftgen_runtime::gpu::driver::{DriverResult, Launch};
use ftgen_testkit::gpu::Card;

const MISTAKES: &str = r#"
struct Words { u32* at; };
KERNEL(64) void races(const Words words) {
    dynamic_shared()[threadIdx.x] = 1;
    words.at[threadIdx.x] = dynamic_shared()[63 - threadIdx.x];
}
KERNEL(64) void diverges(const Words) { if (lane_id() < 16) sync_warp(); else sync_block(); }
KERNEL(64) void overruns_shared(const Words) { dynamic_shared()[threadIdx.x + 1] = 0; }
KERNEL(64) void overruns_buffer(const Words words) { words.at[threadIdx.x + 1] = 0; }
"#;

fn run(kernel: &str, words: usize) -> DriverResult<Vec<u32>> {
    let card = Card::emulated("sm_90");
    let device = card.device();
    let function = device.module(&crate::with_prelude(&device.info().target, MISTAKES), None)?.function(kernel)?;
    let (stream, words) = (device.stream()?, device.allocate(4 * words)?);
    // SAFETY: an emulated allocation is padded to 256 bytes, and outlives the wait.
    unsafe {
        stream.launch(&function, Launch::new(1, if words.bytes() == 256 { 64 } else { 32 }).shared(64), &words.ptr())
    }?;
    stream.synchronize()?;
    words.read()
}

#[test]
fn a_missing_barrier_gives_wrong_values() {
    assert!(run("races", 64).unwrap().contains(&0xff));
}

#[test]
fn mismatched_barriers_and_shared_overruns_fail_the_stream() {
    assert!(run("diverges", 64).unwrap_err().reason.contains("wait at different barriers"));
    assert!(run("overruns_shared", 64).unwrap_err().reason.contains("past its dynamic shared memory"));
}

#[test]
#[should_panic(expected = "wrote past the end of a buffer of 128 bytes")]
fn a_write_just_past_a_buffer_is_found() {
    run("overruns_buffer", 32).unwrap();
}
