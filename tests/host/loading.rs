use std::process::Command;

use ftgen_codegen::llvm;
use ftgen_runtime::cpu::object::{Image, Object};
use ftgen_runtime::cpu::tier::Tier;

/// A table, a vector constant and a call: one of each kind of relocation.
const KERNEL: &str = r#"
@table = private constant [4 x i32] [i32 11, i32 22, i32 33, i32 44]
define i32 @scale(i32 %x) noinline {
  %first = insertelement <4 x i32> poison, i32 %x, i32 0
  %all = shufflevector <4 x i32> %first, <4 x i32> poison, <4 x i32> zeroinitializer
  %mixed = xor <4 x i32> %all, <i32 1, i32 20, i32 300, i32 4000>
  %sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %mixed)
  ret i32 %sum
}
define i32 @look_up(i64 %index) {
  %place = getelementptr i32, ptr @table, i64 %index
  %entry = load i32, ptr %place
  %result = call i32 @scale(i32 %entry)
  ret i32 %result
}
"#;

/// `look_up(2)`
fn expected() -> i32 {
    [1, 20, 300, 4000].map(|mask| 33 ^ mask).iter().sum()
}

#[test]
fn every_tier_compiles_repeatably_and_runs_where_it_can() {
    for tier in Tier::ALL {
        let object = llvm::compile(KERNEL, tier).unwrap();
        assert_eq!(object, llvm::compile(KERNEL, tier).unwrap());
        assert!(llvm::assembly(KERNEL, tier).unwrap().contains("look_up:"));
        if tier.arch() != Tier::best().arch() {
            assert!(Object::load(&object).unwrap_err().to_string().contains(tier.arch().name()));
        } else if tier.check().is_ok() {
            let object = Object::load(&object).unwrap();
            // SAFETY: this is the signature in the source above.
            let look_up: extern "C" fn(u64) -> i32 =
                unsafe { std::mem::transmute(object.function("look_up").unwrap()) };
            assert_eq!(look_up(2), expected());
            assert!(object.function("absent").unwrap_err().to_string().contains("absent"));
        }
    }
}

/// The table lies pages away from the code, so that both halves of its address matter.
#[test]
fn arm_relocations_are_right_under_qemu() {
    let padding = "@padding = constant [21004 x i8] zeroinitializer\n";
    let image = Image::link(&llvm::compile(&format!("{padding}{KERNEL}"), Tier::Neon).unwrap()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let (start, [bytes, source, program]) =
        (image.functions["look_up"], ["image", "main.s", "main"].map(|name| folder.path().join(name)));
    std::fs::write(&bytes, image.bytes).unwrap();
    let exit_with_result = "mov x8, 93\nsvc 0";
    let text = format!(
        ".globl _start\n_start: mov x0, 2\nbl image + {start}\n{exit_with_result}\n.p2align 12\nimage: .incbin {bytes:?}\n"
    );
    std::fs::write(&source, text).unwrap();
    let mut assembler = Command::new("aarch64-linux-gnu-gcc");
    assert!(assembler.args(["-nostdlib", "-static", "-o"]).args([&program, &source]).status().unwrap().success());
    assert_eq!(Command::new("qemu-aarch64").arg(program).status().unwrap().code(), Some(expected() % 256));
}

#[test]
fn kernels_that_need_a_linker_are_refused() {
    let refusal = |ir| llvm::compile(ir, Tier::Avx2).unwrap_err().to_string();
    let calls = "define float @f(float %x) {\n %y = call float @llvm.exp.f32(float %x)\n ret float %y\n}";
    assert!(refusal(calls).contains("expf"));
    assert!(refusal("@counter = global i32 1").contains("writable"));
    assert!(refusal("define void @f() {\n nonsense\n}").contains("kernel:2"));
}

#[test]
fn a_truncated_object_is_an_error() {
    let object = llvm::compile(KERNEL, Tier::best()).unwrap();
    assert!((0..object.len() - 1).all(|length| Object::load(&object[..length]).is_err()));
}
