//! Plans as text: one in full, or several as rows.

use ftgen::Backend;
use ftgen_core::Size;

use super::estimate::{Estimate, Home, Part};
use super::machine::Machine;
use super::{Plan, Refused};
use crate::commands::bench::table::{Table, figure, percent};

pub fn all(machine: &Machine, context: u64, plans: &[Plan], refused: &[Refused], assumptions: &[String]) {
    let gpu = machine.gpu.map_or("no GPU".into(), |gpu| format!("{} on the GPU", Size(gpu.bytes)));
    println!("With {} of RAM, {gpu} and a context of {context} tokens:\n", Size(machine.ram_bytes));
    match plans {
        [] => {}
        [plan] if refused.is_empty() => in_full(plan, machine),
        _ => as_rows(plans),
    }
    for Refused { model, reason } in refused {
        println!("{} cannot run: {reason}", model.escape_debug());
    }
    println!("\nAssumptions");
    assumptions.iter().for_each(|line| println!("  {line}"));
}

fn size(part: Part) -> String {
    part.bytes
        .map_or("unknown".into(), |bytes| format!("{}{}", if part.is_rough { "roughly " } else { "" }, Size(bytes)))
}

fn in_full(Plan { estimate, command, disk_command, .. }: &Plan, machine: &Machine) {
    let Estimate { architecture, format, layers, experts, other_weights, kv_cache, backend, cached, .. } = estimate;
    println!("{}, {layers} expert layers in {format}", architecture.escape_debug());
    for (name, &part) in [("experts", experts), ("other weights", other_weights), ("KV cache", kv_cache)] {
        let home = match part.home {
            Home::Gpu => "on the GPU".into(),
            Home::Ram if *backend == Backend::Hybrid => format!("in RAM, with {} cached on the GPU", percent(*cached)),
            Home::Ram => "in RAM".into(),
        };
        println!("  {name:<14}{:>17}  {home}", size(part));
    }
    if machine.gpu.is_some_and(|gpu| !gpu.shares_ram) && *backend == Backend::Cpu {
        println!("The GPU has no room for the other weights and the KV cache; a shorter --context may help.");
    }
    let Some(command) = command else {
        let (needed, ram) = (Size(estimate.ram_bytes), Size(machine.ram_bytes));
        println!("\nIt does not fit: it needs {needed} of RAM, and there are {ram}. Try a smaller quantization.");
        if let Some(command) = disk_command {
            let copy = size(*experts);
            println!("Or run it at the disk's pace, with a packed copy of the experts ({copy}):\n\n  {command}");
        }
        return;
    };
    println!("\nIt fits, with the backend {backend}.");
    let (rate, experts_ms) = (figure(estimate.tokens_per_s), estimate.experts_ms);
    match estimate.other_ms {
        Some(other_ms) => println!(
            "About {rate} tokens/s: {experts_ms:.1} ms a token in the experts, and {other_ms:.1} ms in the rest."
        ),
        None => println!(
            "At most {rate} tokens/s: {experts_ms:.1} ms a token in the experts. The rest of the model is unknown."
        ),
    }
    println!("\n  {command}");
}

fn as_rows(plans: &[Plan]) {
    let headings = ["model", "experts", "other weights", "KV cache", "fits", "backend", "cached", "tokens/s"];
    let mut table = Table::new("Each quantization", &headings);
    for Plan { model, estimate, .. } in plans {
        let name = model.rsplit('/').next().unwrap_or(model).escape_debug().to_string();
        let sizes = [estimate.experts, estimate.other_weights, estimate.kv_cache].map(size);
        let verdict = match estimate.fits {
            true => {
                ["yes".into(), estimate.backend.to_string(), percent(estimate.cached), figure(estimate.tokens_per_s)]
            }
            false => ["no", "-", "-", "-"].map(String::from),
        };
        table.row([name].into_iter().chain(sizes).chain(verdict));
    }
    println!("{table}");
    match plans.iter().rev().find_map(|plan| plan.command.as_ref()) {
        Some(command) => println!("To run the largest that fits:\n\n  {command}"),
        None => println!("None of them fits."),
    }
}
