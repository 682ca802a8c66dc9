//! Every vendor's primitives give what Rust's own arithmetic does.

use ftgen_runtime::gpu::driver::{Device, Function, Launch};
use ftgen_testkit::gpu::{Card, MockHip, on_cards};
use half::{bf16, f16};

pub fn probe(device: &Device, name: &str) -> Function {
    let source = crate::with_prelude(&device.info().target, crate::PROBES);
    let image = (device.info().name == "mock").then(|| MockHip::image(&source));
    device.module(&source, image.as_deref()).unwrap().function(name).unwrap()
}

const THREADS: usize = 128;

fn inputs() -> Vec<[u32; 4]> {
    // Ties for each rounding, overflow of f16 and of i32, and subnormals of f16 and f32.
    let edges = [0.5, 1.5, -2.5, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 2048.0, 65520.0, 3e9, -3e9, 3e-6, 1e-40f32];
    let mut state = 1u64;
    let mut next = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 32) as u32
    };
    let thread = |i| [next(), next(), next(), edges.get(i).copied().unwrap_or(next() as i32 as f32 / 1e7).to_bits()];
    (0..2 * THREADS).map(thread).collect()
}

fn expected(inputs: &[[u32; 4]], thread: usize) -> Vec<(&'static str, u32)> {
    let ([a, b, c, x], lane) = (inputs[thread], thread % 32);
    let (x, y) = (f32::from_bits(x), b as i32 as f32 / 1048576.0);
    let warp: Vec<u32> = inputs[thread - lane..][..32].iter().map(|words| words[0]).collect();
    let (signed, unsigned) =
        (|x: u32| x.to_le_bytes().map(|x| x as i8 as i32), |x: u32| x.to_le_bytes().map(i32::from));
    let dot = |a: [i32; 4], b: [i32; 4]| c.wrapping_add_signed((0..4).map(|i| a[i] * b[i]).sum());
    let joined = u64::from(b) << 32 | u64::from(a);
    let permute = |selector: u32| {
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
            let byte = joined.to_le_bytes()[(selector >> shift & 7) as usize];
            if selector >> shift & 8 == 0 { byte } else { byte / 128 * 255 }
        }))
    };
    let pack = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
    vec![
        ("shuffle", warp[b as usize % 32]),
        ("shuffle_xor", warp[lane ^ 5]),
        ("shuffle_up", lane.checked_sub(3).map_or(a, |lane| warp[lane])),
        ("lanes_where", (0..32).map(|lane| (warp[lane] % 2) << lane).sum()),
        ("warp_sum", warp.iter().fold(0, |sum, &x| x.wrapping_add(sum))),
        ("warp_max", warp.iter().copied().fold(0, u32::max)),
        ("funnel_right", (joined >> (c % 32)) as u32),
        ("dot4_us", dot(unsigned(a), signed(b))),
        ("dot4_uu", dot(unsigned(a), unsigned(b))),
        ("byte_permute", permute(c & 0x7777)),
        ("byte_permute_signs", permute(c)),
        ("half_to_float", f16::from_bits(a as u16 & 0xbfff).to_f32().to_bits()),
        ("bf16_to_float", a << 16),
        ("pack_half", pack(f16::from_f32(x).to_bits(), f16::from_f32(y).to_bits())),
        ("pack_bf16", pack(bf16::from_f32(x).to_bits(), bf16::from_f32(y).to_bits())),
        ("no contraction", (x * y + x).to_bits()),
        ("fma_rn", x.mul_add(y, x).to_bits()),
        ("division", (x / y).to_bits()),
        ("round_even", x.round_ties_even().to_bits()),
        ("round_to_int", x.round_ties_even() as i32 as u32),
        ("load_stream", b),
        ("load_fresh", c),
        ("dynamic_shared", inputs[thread ^ (THREADS - 1)][0]),
    ]
}

/// Runs a probe in two blocks, with all the shared memory that a block may have.
fn run(device: &Device, name: &str, input: &[u32], output: &[u32]) -> Vec<u32> {
    let (function, stream) = (probe(device, name), device.stream().unwrap());
    let (input, output) = (device.upload(input).unwrap(), device.upload(output).unwrap());
    let shape = Launch::new(2, THREADS as u32).shared(device.info().shared_bytes);
    // SAFETY: the buffers outlive the wait.
    unsafe { stream.launch(&function, shape, &[input.ptr(), output.ptr()]) }.unwrap();
    stream.synchronize().unwrap();
    output.read().unwrap()
}

on_cards! {
    [turing = "sm_75", hopper = "sm_90", hip_wave64 = "gfx942", hip_wave32 = "gfx1100"]
    fn primitives_match_rust(card: &Card) {
        let inputs = inputs();
        let blank = vec![0; expected(&inputs, 0).len() * inputs.len()];
        let results = run(card.device(), "primitives", inputs.as_flattened(), &blank);
        for thread in 0..inputs.len() {
            for (index, (name, value)) in expected(&inputs, thread).into_iter().enumerate() {
                assert_eq!(results[index * inputs.len() + thread], value, "{name} in thread {thread}");
            }
        }
    }
}

on_cards! {
    fn atomics_lose_nothing(card: &Card) {
        let values: Vec<u32> = (10..266).collect();
        let results = run(card.device(), "atomics", &values, &[0, u32::MAX, 0, 0, 0, 0]);
        assert_eq!(results, [values.iter().sum(), 10, 265, 127, 1, 9]);
    }
}
