//! The HIP driver, against AMD's headers and against a mock of its library.

use ftgen_runtime::gpu::driver::{Until, hip};
use ftgen_testkit::gpu::{Faults, MockHip, Rocm, native};

use crate::driver::{check_copies, replay_handshake};

/// C's view of a parameter: its size, and what it points to where the driver writes through it.
const SHAPES: &str = r#"
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <hip/hip_runtime_api.h>
typedef uint8_t u8; typedef uint32_t u32; typedef int32_t i32; typedef uint64_t u64; typedef size_t usize;
typedef float f32; typedef char c_char; typedef void* Raw; typedef void* DevicePtr;
template <class Ours, class Theirs> constexpr bool same() {
    if constexpr (std::is_same_v<Ours, void*>) return std::is_pointer_v<Theirs>;
    else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
        return same<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
                std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}
template <class... Ours> struct Takes {
    template <class... Theirs, std::enable_if_t<sizeof...(Theirs) == sizeof...(Ours), int> = 0>
    static constexpr bool like(hipError_t (*)(Theirs...)) { return (same<Ours, Theirs>() && ...); }
};
static_assert(sizeof(hipError_t) == 4 && hipSuccess == 0);
"#;

fn c_type(rust: &str) -> String {
    let pointee = rust.strip_prefix("*mut ").or(rust.strip_prefix("*const "));
    pointee.map_or(rust.into(), |pointee| c_type(pointee) + "*")
}

#[test]
fn signatures_layouts_and_constants_match_the_headers() {
    let include = std::env::var("FTGEN_HIP_INCLUDE").expect("FTGEN_HIP_INCLUDE, which scripts/test sets");
    let flags = [format!("-I{include}"), "-D__HIP_PLATFORM_AMD__".into(), "-D__HIP_DISABLE_CPP_FUNCTIONS__".into()];
    let signature = |name: &str, parameters: &[&str]| {
        let parameters = parameters.iter().map(|parameter| c_type(parameter)).collect::<Vec<_>>().join(", ");
        format!("static_assert(Takes<{parameters}>::like({name}), \"{name}\");\n")
    };
    let functions = hip::SIGNATURES.iter().filter(|(name, _)| *name != "_");
    let mut checks: String = functions.map(|(name, parameters)| signature(name, parameters)).collect();
    checks.extend(hip::assumptions().iter().map(|(what, value)| format!("static_assert(({what}) == {value});\n")));
    // Compiled code is cached by its text, which must therefore change with the headers.
    let header = std::fs::read(format!("{include}/hip/hip_runtime_api.h")).expect("HIP's headers");
    let compile =
        |checks| native::library(&format!("// {}{SHAPES}{checks}", ftgen_runtime::disk::digest(&header)), &flags);
    compile(checks).unwrap_or_else(|complaint| panic!("{complaint}"));
    let complaint = compile(signature("hipMemGetInfo", &["*mut u32", "*mut usize"])).unwrap_err();
    assert!(complaint.contains("static assertion failed: hipMemGetInfo"), "{complaint}");
}

#[test]
fn the_handshake_is_captured_in_whichever_way_works() {
    for (rocm, splices) in [(Rocm::Records, false), (Rocm::Executes, true)] {
        let mock = MockHip::new("gfx942", rocm);
        assert_eq!(replay_handshake(&mock.device()).unwrap(), [2, 22, 222], "{rocm:?}");
        assert_eq!(mock.spliced() > 0, splices, "{rocm:?}");
        assert_eq!(mock.emulator.live_regions(), 0);
    }
}

#[test]
fn a_handshake_that_would_replay_wrongly_is_refused_under_capture_only() {
    for rocm in [Rocm::ExecutesWithoutNodes, Rocm::ReplaysWithoutWaits, Rocm::ReplaysStale] {
        let device = MockHip::new("gfx1100", rocm).device();
        let refusal = replay_handshake(&device).unwrap_err().to_string();
        assert!(refusal.contains("does not replay them in a graph"), "{rocm:?}: {refusal}");
        let (signal, stream) = (device.signal().unwrap(), device.stream().unwrap());
        // SAFETY: the word outlives the wait.
        unsafe { stream.write_value(signal.ptr(), 3).and(stream.wait_value(signal.ptr(), Until::Equal(3))) }.unwrap();
        stream.synchronize().unwrap();
        assert_eq!(signal.read::<u32>().unwrap()[0], 3);
    }
    let refusal = replay_handshake(&MockHip::new("gfx1100", Rocm::Unsupported).device()).unwrap_err();
    assert_eq!(refusal.to_string(), "stream memory operations: the card has none");
}

#[test]
fn the_driver_describes_its_card_copies_and_leaves_no_error_behind() {
    let mock = MockHip::new("gfx942", Rocm::Records);
    let device = mock.device();
    let info = device.info();
    assert_eq!((info.target.name.as_str(), info.multiprocessors, info.shared_bytes), ("gfx942", 4, 65536));
    check_copies(&device);
    mock.emulator.inject(Faults { pin_limit: Some(0), ..Faults::default() });
    // SAFETY: the memory is static.
    let refusal = unsafe { device.register(&[0; 64]) }.err().unwrap();
    assert_eq!(refusal.to_string(), "hipHostRegister: the mock refuses (error 1)");
    assert_eq!(mock.last_error(), 0);
}
