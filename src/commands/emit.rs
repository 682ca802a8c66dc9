//! `ftgen emit`

use anyhow::{Result, bail};
use ftgen::kernels::{distinct_layers, tuned_schedules};
use ftgen::{Model, Options, Precision, Targets};
use ftgen_codegen::{Family, Key};
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::{Device, Target};

use super::arguments::{ModelArguments, one_of};
use super::output::print_json;

/// Each family's kernels share a source file, and any of their names finds it.
const KERNELS: [(Family, &[&str]); 4] = [
    (Family::Cpu, &["cpu"]),
    (Family::GpuDecode, &["decode", "dedup", "expert"]),
    (Family::GpuPrefill, &["prefill"]),
    (Family::GpuStep, &["step", "ensure", "fetch", "publish", "combine"]),
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// cpu, decode, dedup, prefill, ensure, fetch, publish or combine; or a file's name in the model's bundle. Without
    /// it, the kernels are listed
    #[arg(help_heading = None)]
    kernel: Option<String>,
    /// Print machine code instead of source
    #[arg(long, help_heading = "Options")]
    asm: bool,
    /// A CPU tier, a GPU architecture, `cuda` or `hip` [default: this machine's]
    #[arg(long, visible_aliases = ["isa", "cpu", "gpu"], help_heading = "Options")]
    target: Option<String>,
    /// The model's own number for the layer [default: the first]
    #[arg(long, help_heading = "Options")]
    layer: Option<usize>,
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name), default_value_t, help_heading = "Options")]
    precision: Precision,
    /// Print JSON
    #[arg(long, help_heading = "Options")]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let model = Model { checkpoint: arguments.model.open()? };
    let device = Device::open(0).ok();
    let Some(kernel) = &arguments.kernel else {
        let keys = Targets::default().keys(&distinct_layers(&model), device.as_ref())?;
        let names: Vec<_> = keys.iter().map(Key::name).collect();
        if arguments.json {
            return print_json(&serde_json::json!({ "kernels": names }));
        }
        println!("{}", names.join("\n"));
        return Ok(());
    };
    let key = find(&model, kernel, &arguments, device.as_ref())?;
    let source = ftgen_codegen::generate(&key, &tuned_schedules(&Options::default(), device.as_ref())?(&key))?.source;
    let text = if arguments.asm { ftgen_codegen::assembly(&key, &source)? } else { source };
    if arguments.json {
        return print_json(&serde_json::json!({ "kernel": key.name(), "text": text }));
    }
    print!("{text}");
    Ok(())
}

fn find(model: &Model, kernel: &str, arguments: &Arguments, device: Option<&Device>) -> Result<Key> {
    let kernel = kernel.to_ascii_lowercase();
    let Some(&(family, _)) = KERNELS.iter().find(|(_, names)| names.contains(&kernel.as_str())) else {
        return find_file(model, kernel.split('.').next().unwrap_or_default());
    };
    let target = match (family, &arguments.target, device) {
        (Family::Cpu, Some(name), _) => Tier::from_user(name)?.name().to_owned(),
        (Family::Cpu, None, _) => Tier::best().name().to_owned(),
        (_, Some(name), _) => Target::from_user(name)?.name,
        (_, None, Some(device)) => device.info().target.name.clone(),
        (_, None, None) => if arguments.asm { "sm_90" } else { "cuda" }.to_owned(),
    };
    let layer = arguments.layer.map_or(Ok(&model.checkpoint.layers()[0]), |number| model.checkpoint.layer(number))?;
    let problem = ftgen_codegen::Problem { layer: layer.spec.clone(), precision: arguments.precision };
    Ok(Key { family, problem, target })
}

/// A key's name ends in its target.
fn find_file(model: &Model, stem: &str) -> Result<Key> {
    let endings = stem.match_indices('_').map(|(at, _)| &stem[at + 1..]);
    let mut targets = Targets::default();
    targets.cpu = Some(vec!["all".to_owned()]);
    targets.gpu = Some(endings.filter(|name| Target::parse(name).is_ok()).map(str::to_owned).collect());
    match targets.keys(&distinct_layers(model), None)?.into_iter().find(|key| key.name() == stem) {
        Some(key) => Ok(key),
        None => {
            let names: Vec<_> = KERNELS.iter().flat_map(|(_, names)| *names).copied().collect();
            bail!("the model has no kernel {stem:?}; name one of {}, or leave it out for a list", names.join(", "))
        }
    }
}
