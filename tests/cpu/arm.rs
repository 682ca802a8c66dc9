//! The AArch64 tiers' real instructions, under qemu.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ftgen_codegen::Unit;
use ftgen_formats::{GRANULE, TILE_ROWS};
use ftgen_runtime::abi::KernelStruct;
use ftgen_runtime::cpu::kernels::{ExpertArgs, PathPlan, Plan, ROUTE_PADDING, Route};

use super::tiers::promised;
use super::*;

pub const TESTED: &[Tier] = &[Tier::PortableArm, Tier::Neon, Tier::NeonI8mm];
const TOKENS: usize = 8;

fn output(command: &mut Command) -> Vec<u8> {
    let program = command.get_program().to_owned();
    let output = command.output().unwrap_or_else(|error| panic!("{program:?}: {error}; scripts/test installs it"));
    assert!(output.status.success(), "{program:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn driver(records: &Records, plan: &Plan, path: &PathPlan) -> String {
    let LayerSpec { hidden, intermediate, .. } = records.spec;
    let sizes = [
        ("TOKENS", TOKENS),
        ("INTERLEAVED", path.interleaved.unwrap_or(0)),
        ("HIDDEN", hidden),
        ("RECORD_BYTES", records.layout.bytes),
        ("ROUTE_PADDING", ROUTE_PADDING),
        ("SLOT_BYTES", plan.slot.bytes),
        ("GATE_INPUT", if path.shares_input { 0 } else { plan.slot.gate_input }),
        ("DOWN_INPUT", plan.slot.down_input),
        ("UP_PIECES", intermediate / GRANULE),
        ("DOWN_PIECES", (hidden / TILE_ROWS).div_ceil(plan.down_tiles)),
    ];
    let entry = |stage: &str| format!("#define {} {}_{stage}\n", stage.to_uppercase(), path.name);
    [
        "#include <assert.h>\ntypedef unsigned char u8;\ntypedef unsigned long u64;\n".into(),
        "typedef struct Route Route;\ntypedef struct ExpertArgs ExpertArgs;\n".into(),
        format!("{}\n{}\n", Route::c_definition(), ExpertArgs::c_definition()),
        sizes.map(|(name, value)| format!("#define {name} {value}\n")).concat(),
        ["prepare", "gate_up", "down"].map(entry).concat(),
        include_str!("arm.c").into(),
    ]
    .concat()
}

fn emulate(folder: &Path, unit: &Unit, driver: &str, input: &[u8], processor: &str) -> Vec<f32> {
    for (name, contents) in
        [("kernels.o", unit.binary.as_deref().unwrap()), ("main.c", driver.as_bytes()), ("in", input)]
    {
        fs::write(folder.join(name), contents).unwrap();
    }
    output(Command::new("aarch64-linux-gnu-gcc").args(["-static", "main.c", "kernels.o"]).current_dir(folder));
    let input = File::open(folder.join("in")).unwrap();
    let rows = output(Command::new("qemu-aarch64").args(["-cpu", processor, "a.out"]).current_dir(folder).stdin(input));
    rows.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// `processor` has the tier's features and, where qemu has such a model, no later ones.
fn check(tier: Tier, processor: &str) {
    let fast = usual_layers(tier).into_iter().map(|layer| (layer, Precision::Fast));
    let cases: Vec<_> = fast.chain([(precise_layer(), Precision::Precise)]).collect();
    cases.into_par_iter().for_each(|(layer, precision)| {
        let (records, x, folder) = (records(&layer), Sample::new(&layer, TOKENS, 1).x, tempfile::tempdir().unwrap());
        let step = HostStep { x: &x, ids: &[0; TOKENS], weights: &[1.0; TOKENS] };
        let unit = &bundle(&key(&layer, precision, tier)).units[0];
        let (plan, input) = (unit.plan::<Plan>().unwrap(), [records.record(0), bytemuck::cast_slice(&x)].concat());
        for path in &plan.paths {
            let y = emulate(folder.path(), unit, &driver(&records, &plan, path), &input, processor);
            let label = format!("{} on the {} path of {tier}", layer.format_name(), path.name);
            if path.reproducible && !has_floats(&layer) {
                // Adding to a token's zero turns a row's -0 into +0.
                let y: Vec<_> = y.iter().map(|value| 0.0 + value).collect();
                assert_same_bits(&y, &promised(&records, &step, precision), &label);
            } else {
                assert_accurate(&y, &records, &step, precision, &label);
            }
        }
    });
}

#[test]
fn portable_arm() {
    check(TESTED[0], "cortex-a53");
}

#[test]
fn neon() {
    check(TESTED[1], "neoverse-n1");
}

#[test]
fn neon_i8mm() {
    check(TESTED[2], "max");
}
