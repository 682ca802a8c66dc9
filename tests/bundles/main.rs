//! Bundles outlive releases. `version_1.tar.gz` is one that ftgen 0.1.0 built, and `abi.txt` is what its kernels and
//! today's are given.

use std::fmt::Write;
use std::process::Command;

use ftgen::{Backend, Bundle, Experts, Model, ModelOptions, Options, Step};
use ftgen_core::abi::{self, KernelStruct};
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::setup::Setup;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::assert_accurate;

fn version_1() -> (Model, Bundle) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("archive"), include_bytes!("version_1.tar.gz")).unwrap();
    assert!(Command::new("tar").args(["-xzf", "archive"]).current_dir(&folder).status().unwrap().success());
    let mut options = ModelOptions::default();
    options.format = Some("q8_0".into());
    (
        Model::open_with(folder.path().join("config.json"), &options).unwrap(),
        Bundle::open(folder.path().join("bundle")).unwrap(),
    )
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn a_bundle_of_version_1_runs_on_every_backend(card: &Card) {
        let (model, bundle) = version_1();
        let records = ftgen_runtime::load::records(&model, &Options::default(), &|_| {}).unwrap().remove(0);
        for backend in [Backend::Cpu, Backend::Gpu, Backend::Offload, Backend::Hybrid] {
            let mut options = Options::default();
            (options.backend, options.slots) = (backend, Some(3));
            let setup = Setup::choose_on(|_| Ok(card.device().clone()), &model, &options, Some(&bundle)).unwrap();
            let mut experts = Experts::load_for(setup, &model, &bundle, &|_| {}).unwrap();
            for tokens in [1, 5, 70] {
                let (sample, mut y) = (Sample::new(&records.spec, tokens, 1), vec![f32::NAN; tokens * 64]);
                experts.forward(0, &sample.step(), &mut y).unwrap();
                assert_accurate(&y, &records, &sample.step(), options.precision, backend.name());
            }
            if backend != Backend::Cpu {
                let buffers = StepBuffers::new(card.device(), 128, 8).unwrap();
                let mut step = Step::from(buffers.step(2, 2));
                step.ids_stride = 4;
                // SAFETY: the step is refused before anything is enqueued.
                let refusal = unsafe { experts.start(0, &step, std::ptr::null_mut()) }.unwrap_err();
                assert!(refusal.to_string().contains("`ftgen build` again"), "{refusal}");
            }
        }
    }
}

/// Every struct's layout, every shared constant, and the members of every plan.
fn describe_abi() -> String {
    let mut text = String::new();
    macro_rules! structs {
        ($($module:ident: $($name:ident)*;)*) => {$($(
            let members = abi::$module::$name::MEMBERS.iter().map(|m| format!("{} {} at {}", m.c_type, m.name, m.offset));
            let (name, bytes) = (concat!(stringify!($module), "::", stringify!($name)), size_of::<abi::$module::$name>());
            writeln!(text, "{name}, {bytes} bytes: {}", members.collect::<Vec<_>>().join(", ")).unwrap();
        )*)*};
    }
    structs! {
        cpu: Route ExpertArgs CombineArgs Quantized;
        decode: DecodeArguments;
        prefill: SortedRoute Tile PrefillArguments;
        step: Entry Slot PoolState Stats Balance Channel RequestHeader Answer PublishArguments EnsureArguments
            FetchArguments CombineArguments PackArguments;
        ahead: Forecast GuessCounts Arrivals Outlook EnsureAheadArguments ForecastArguments FetchAheadArguments
            CombineAheadArguments PrefetchArguments;
    }
    macro_rules! constants {
        ($($module:ident::$name:ident)*) => {$(
            writeln!(text, "{}::{} = {}", stringify!($module), stringify!($name), abi::$module::$name).unwrap();
        )*};
    }
    constants!(cpu::ROUTE_PADDING decode::MOST_ROUTES decode::GROUP_WORDS decode::SUM_THREADS prefill::ROW_THREADS);
    for (name, value) in abi::step::CONSTANTS {
        writeln!(text, "step::{name} = {value}").unwrap();
    }
    for (name, value) in abi::ahead::CONSTANTS {
        writeln!(text, "ahead::{name} = {value}").unwrap();
    }
    for unit in version_1().1.units.iter().filter(|unit| ["avx2", "cuda"].contains(&unit.key.target.as_str())) {
        let plan = ftgen_codegen::generate(&unit.key, &Default::default()).unwrap().plan;
        writeln!(text, "the plan of {}: {}", unit.key.family.name(), members(&plan)).unwrap();
    }
    text
}

fn members(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Array(items) => format!("[{}]", members(&items[0])),
        serde_json::Value::Object(object) => {
            let mut names: Vec<_> = object.iter().map(|(name, value)| format!("{name}{}", members(value))).collect();
            names.sort();
            format!("{{{}}}", names.join(" "))
        }
        _ => String::new(),
    }
}

/// No variable rewrites the file. A new line is harmless if the runtime does without it in an older bundle. A changed
/// or removed one breaks stored bundles, and needs a new version and a way to run the old ones.
#[test]
fn the_abi_is_that_of_version_1() {
    let described = describe_abi();
    assert!(described == include_str!("abi.txt"), "the ABI is now:\n{described}");
}
