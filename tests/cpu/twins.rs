//! Runs any x86 tier's kernels on this processor, with each intrinsic replaced by a twin in plain IR.
//!
//! That checks the kernels' logic. The instructions themselves run only on their hardware.

use std::collections::BTreeSet;

use ftgen_codegen::{Generated, generate, llvm};
use ftgen_runtime::bundle::Unit;

use super::*;

/// What AMX's twins hold their eight tiles in. One thread may use them at a time.
pub struct Tiles(Vec<u8>);

impl Tiles {
    pub fn new() -> Self {
        Self(vec![0; 8 * 1024])
    }
}

/// The key's kernels, labelled as the best tier that runs here.
pub fn bundle(key: &Key, schedule: &Schedule, tiles: &mut Tiles) -> Bundle {
    let Generated { source, plan } = generate(key, schedule).unwrap();
    // This processor may have no register of the width that `@settle` asks for.
    let mut source = source.replace("@llvm.x86.", "@twin.").replace("call void @settle", ";");
    let name = |rest: &str| rest.split('(').next().unwrap().to_owned();
    for name in source.split("@twin.").skip(1).map(name).collect::<BTreeSet<_>>() {
        source += &twin(&name, tiles.0.as_mut_ptr() as usize);
    }
    let tier = Tier::available().into_iter().find(|tier| *tier != Tier::Amx).unwrap();
    let (key, binary) = (Key { target: tier.name().into(), ..key.clone() }, llvm::compile_cached(&source, tier));
    Bundle { units: vec![Unit { key, plan, binary: Some(binary.unwrap()), source }] }
}

fn twin(name: &str, tiles: usize) -> String {
    let define = |result: &str, parameters: &str, body: String| {
        format!("define internal {result} @twin.{name}({parameters}) noinline \"no-builtins\" {{\n{body}\n}}\n")
    };
    let tile =
        |name: &str| format!("%{name}.at = getelementptr [1024 x i8], ptr inttoptr (i64 {tiles} to ptr), i8 %{name}\n");
    let shuffle = |index: &str| {
        let body = format!("{}{index}\n%r = extractelement %bytes %t, i32 %place", bytes("x", 1, "zext"));
        define("%bytes", "%bytes %t, %bytes %x", lanewise("%bytes", "i8", &["%bytes %x"], &body))
    };
    let gather = |parameters: &str| {
        let body = lane("x", "i32") + "%at = getelementptr i32, ptr %t, i32 %x0\n%r = load i32, ptr %at";
        define("%words", parameters, lanewise("%words", "i32", &["%words %x"], &body))
    };
    match name {
        "avx512.vpdpbusd.256" | "avx512.vpdpbusd.512" => {
            let body = lane("c", "i32") + &bytes("w", 4, "zext") + &bytes("x", 4, "sext") + &sum_of_products(4);
            let operands = ["%words %c", "%bytes %w", "%bytes %x"];
            define(
                "%words",
                &operands.join(", "),
                lanewise("%words", "i32", &operands, &(body + "%r = add i32 %c0, %sum")),
            )
        }
        "avx2.pmadd.ub.sw" | "avx512.pmaddubs.w.512" => {
            let saturate = "%low = call i32 @llvm.smax(i32 %sum, i32 -32768)
                %kept = call i32 @llvm.smin(i32 %low, i32 32767)\n%r = trunc i32 %kept to i16";
            let body = bytes("w", 2, "zext") + &bytes("x", 2, "sext") + &sum_of_products(2) + saturate;
            define("%shorts", "%bytes %w, %bytes %x", lanewise("%shorts", "i16", &["%bytes %w", "%bytes %x"], &body))
        }
        "avx2.pmadd.wd" | "avx512.pmaddw.d.512" => {
            let body = widened("w", "i16", 2, "sext") + &widened("x", "i16", 2, "sext") + &sum_of_products(2);
            let body = lanewise("%words", "i32", &["%shorts %w", "%shorts %x"], &(body + "%r = freeze i32 %sum"));
            define("%words", "%shorts %w, %shorts %x", body)
        }
        // The kernels' indices never have the top bit, which would give 0.
        "avx2.pshuf.b" | "avx512.pshuf.b.512" => {
            shuffle("%half = and i32 %i, -16\n%low = and i32 %x0, 15\n%place = or i32 %half, %low")
        }
        "avx512.permvar.qi.512" => shuffle("%place = and i32 %x0, 63"),
        "avx512.vpermi2var.qi.512" => {
            let body = bytes("x", 1, "zext")
                + "%place = and i32 %x0, 63\n%bit = and i32 %x0, 64\n%early = icmp eq i32 %bit, 0
                %t = select i1 %early, %bytes %first, %bytes %last\n%r = extractelement %bytes %t, i32 %place";
            define("%bytes", "%bytes %first, %bytes %x, %bytes %last", lanewise("%bytes", "i8", &["%bytes %x"], &body))
        }
        "avx512.pmultishift.qb.512" => {
            let body = bytes("c", 1, "zext")
                + "%word = lshr i32 %i, 3\n%at = getelementptr i64, ptr %x.memory, i32 %word\n%x0 = load i64, ptr %at
                %by = zext i32 %c0 to i64\n%turned = call i64 @llvm.fshr(i64 %x0, i64 %x0, i64 %by)
                %r = trunc i64 %turned to i8";
            define("%bytes", "%bytes %c, %bytes %x", lanewise("%bytes", "i8", &["%bytes %c", "%bytes %x"], &body))
        }
        "avx2.gather.d.d.256" => gather("%words %old, ptr %t, %words %x, %words %all, i8 %four"),
        "avx512.mask.gather.dpi.512" => gather("%words %old, ptr %t, %words %x, %mask %all, i32 %four"),
        "avx512.permvar.sf.512" => {
            let body = lane("x", "i32") + "%place = and i32 %x0, 15\n%r = extractelement %floats %t, i32 %place";
            define("%floats", "%floats %t, %words %x", lanewise("%floats", "float", &["%words %x"], &body))
        }
        "vgf2p8affineqb.512" => {
            let body = lane("x", "i8")
                + "%word = lshr i32 %i, 3\n%at = getelementptr i64, ptr %m.memory, i32 %word
                %rows = load <8 x i8>, ptr %at\n%lane = insertelement <1 x i8> poison, i8 %x0, i32 0
                %copies = shufflevector <1 x i8> %lane, <1 x i8> poison, <8 x i32> zeroinitializer
                %terms = and <8 x i8> %rows, %copies\n%ones = call <8 x i8> @llvm.ctpop(<8 x i8> %terms)
                %odd = trunc <8 x i8> %ones to <8 x i1>\n%reversed = bitcast <8 x i1> %odd to i8
                %product = call i8 @llvm.bitreverse(i8 %reversed)\n%r = xor i8 %product, %constant";
            let body = lanewise("%bytes", "i8", &["%bytes %x", "%bytes %m"], &body);
            define("%bytes", "%bytes %x, %bytes %m, i8 %constant", body)
        }
        "avx2.psign.b" => {
            let body = bytes("x", 1, "sext")
                + &bytes("w", 1, "sext")
                + "%sign = call i32 @llvm.scmp(i32 %w0, i32 0)\n%wide = mul i32 %x0, %sign\n%r = trunc i32 %wide to i8";
            define("%bytes", "%bytes %x, %bytes %w", lanewise("%bytes", "i8", &["%bytes %x", "%bytes %w"], &body))
        }
        "avx512bf16.dpbf16ps.512" => {
            let body = lane("c", "float") + &lane("w", "i32") + &lane("x", "i32") + BF16_PAIR;
            let operands = ["%floats %c", "<32 x bfloat> %w", "<32 x bfloat> %x"];
            define("%floats", &operands.join(", "), lanewise("%floats", "float", &operands, &body))
        }
        "ldtilecfg" => define("void", "ptr %shapes", "ret void".into()),
        "tilerelease" => define("void", "", "ret void".into()),
        "tileloadd64" | "tilestored64" => {
            let (from, to) = if name == "tileloadd64" { ("%memory", "%row") } else { ("%row", "%memory") };
            let body = format!(
                "%offset = mul i32 %i, %step\n%memory = getelementptr i8, ptr %base, i32 %offset
                %row = getelementptr [64 x i8], ptr %t.at, i32 %i
                %line = load <16 x i32>, ptr {from}, align 1\nstore <16 x i32> %line, ptr {to}, align 1"
            );
            let body = tile("t") + "%step = trunc i64 %stride to i32\n" + &repeat("16", &body) + "ret void";
            define("void", "i8 %t, ptr %base, i64 %stride", body)
        }
        "tilezero" => define("void", "i8 %t", tile("t") + "store [1024 x i8] zeroinitializer, ptr %t.at\nret void"),
        "tdpbsud" => {
            let body = "%m = lshr i32 %i, 9\n%k = and i32 %i, 31\n%row = lshr i32 %i, 5\n%n = and i32 %row, 15
                %quad = lshr i32 %k, 2\n%byte = and i32 %k, 3
                %x.at = getelementptr [64 x i8], ptr %a.at, i32 %m, i32 %k\n%x = load i8, ptr %x.at
                %w.at = getelementptr [16 x [4 x i8]], ptr %b.at, i32 %quad, i32 %n, i32 %byte\n%w = load i8, ptr %w.at
                %x0 = sext i8 %x to i32\n%w0 = zext i8 %w to i32\n%product = mul i32 %x0, %w0
                %sum.at = getelementptr i32, ptr %c.at, i32 %row\n%sum = load i32, ptr %sum.at, align 1
                %r = add i32 %sum, %product\nstore i32 %r, ptr %sum.at, align 1";
            define(
                "void",
                "i8 %c, i8 %a, i8 %b",
                ["c", "a", "b"].map(tile).concat() + &repeat("8192", body) + "ret void",
            )
        }
        "tdpbf16ps" => {
            let body = "%m = lshr i32 %i, 8\n%mk = lshr i32 %i, 4\n%kn = and i32 %i, 255\n%n = and i32 %i, 15
                %sum.at = getelementptr [16 x float], ptr %c.at, i32 %m, i32 %n\n%c0 = load float, ptr %sum.at, align 1
                %x.at = getelementptr i32, ptr %a.at, i32 %mk\n%x0 = load i32, ptr %x.at, align 1
                %w.at = getelementptr i32, ptr %b.at, i32 %kn\n%w0 = load i32, ptr %w.at, align 1\n";
            let body = format!("{body}{BF16_PAIR}\nstore float %r, ptr %sum.at, align 1");
            define(
                "void",
                "i8 %c, i8 %a, i8 %b",
                ["c", "a", "b"].map(tile).concat() + &repeat("4096", &body) + "ret void",
            )
        }
        _ => panic!("the intrinsic {name} has no twin"),
    }
}

/// `%r = %c0 + %w0 . %x0`, for words that hold two bf16s.
const BF16_PAIR: &str = "%w.low = shl i32 %w0, 16\n%x.low = shl i32 %x0, 16
    %w.high = and i32 %w0, -65536\n%x.high = and i32 %x0, -65536
    %w.even = bitcast i32 %w.low to float\n%x.even = bitcast i32 %x.low to float
    %w.odd = bitcast i32 %w.high to float\n%x.odd = bitcast i32 %x.high to float
    %half = call float @llvm.fmuladd(float %w.even, float %x.even, float %c0)
    %r = call float @llvm.fmuladd(float %w.odd, float %x.odd, float %half)";

fn repeat(count: &str, body: &str) -> String {
    format!(
        "br label %enter\nenter:\nbr label %loop\nloop:\n%i = phi i32 [0, %enter], [%next, %loop]\n{body}
        %next = add i32 %i, 1\n%more = icmp ult i32 %next, {count}\nbr i1 %more, label %loop, label %done, !llvm.loop !0
        done:\n"
    )
}

/// Returns the vector whose `%i`-th element is the body's `%r`. The operands are put in memory for [`lane`].
fn lanewise(vector: &str, element: &str, operands: &[&str], body: &str) -> String {
    let spill = |operand: &&str| {
        let (kind, name) = operand.rsplit_once(' ').unwrap();
        format!("{name}.memory = alloca {kind}\nstore {operand}, ptr {name}.memory\n")
    };
    let size = |kind: &str| format!("ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i32)");
    let body = format!("{body}\n%r.at = getelementptr {element}, ptr %result, i32 %i\nstore {element} %r, ptr %r.at");
    format!(
        "%result = alloca {vector}\n{}%count = udiv i32 {}, {}\n{}%all.lanes = load {vector}, ptr %result
        ret {vector} %all.lanes",
        operands.iter().map(spill).collect::<String>(),
        size(vector),
        size(element),
        repeat("%count", &body)
    )
}

/// `%NAME0`: an operand's element in lane `%i`.
fn lane(name: &str, element: &str) -> String {
    widened(name, element, 1, "bitcast").replace("to i32", &format!("to {element}"))
}

/// `%NAME0` and so on: the `count` elements that an operand has in lane `%i`, as i32s.
fn widened(name: &str, element: &str, count: usize, extend: &str) -> String {
    let one = |j| {
        format!(
            "%{name}{j}.at = getelementptr [{count} x {element}], ptr %{name}.memory, i32 %i, i32 {j}
            %{name}{j}.narrow = load {element}, ptr %{name}{j}.at
            %{name}{j} = {extend} {element} %{name}{j}.narrow to i32\n"
        )
    };
    (0..count).map(one).collect()
}

fn bytes(name: &str, count: usize, extend: &str) -> String {
    widened(name, "i8", count, extend)
}

/// `%sum` of `%wj * %xj`.
fn sum_of_products(count: usize) -> String {
    let term = |j: usize| format!("%p{j} = mul i32 %w{j}, %x{j}\n%s{} = add i32 %s{j}, %p{j}\n", j + 1);
    format!("%s0 = freeze i32 0\n{}%sum = freeze i32 %s{count}\n", (0..count).map(term).collect::<String>())
}

/// A hybrid step adds these rows to the GPU's, whatever the options.
#[test]
fn amx_gives_the_gpu_rows_in_the_written_arithmetic() {
    let (layer, mut tiles) = (uniform("q4_k"), Tiles::new());
    let (bundle, records) =
        (bundle(&key(&layer, Precision::Fast, Tier::Amx), &Schedule::default(), &mut tiles), records(&layer));
    let sample = Sample::new(&layer, 64, 1);
    let rows = |reproducible| {
        let mut rows = vec![f32::NAN; sample.ids.len() * layer.hidden];
        let mut executor = executor(&bundle, |options| options.reproducible = reproducible);
        executor.run(&records, &sample.step(), Output::Routes(&mut rows)).unwrap();
        rows
    };
    assert_same_bits(&rows(false), &rows(true), "by default");
}
