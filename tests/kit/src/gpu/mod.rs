//! A card for a test to run on: an emulated one, or this machine's.

mod emulator;
mod kernel;
mod memory;
mod mock_hip;
pub mod native;
mod queue;

use std::sync::Arc;

pub use emulator::{Counts, Emulator, Faults};
use ftgen_codegen::{Family, Generated, Key, Problem, Schedule, Unit};
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::setup::Setup;
use ftgen_runtime::{Bundle, Experts, Model, Options};
pub use mock_hip::{MockHip, Rocm};

pub struct Card {
    device: Device,
    emulator: Option<Arc<Emulator>>,
}

impl Card {
    pub fn emulated(architecture: &str) -> Self {
        let emulator = Arc::new(Emulator::new(architecture));
        Self { device: Device::new(emulator.clone()), emulator: Some(emulator) }
    }

    pub fn hardware() -> Self {
        Self { device: Device::open(0).unwrap_or_else(|error| panic!("{error}")), emulator: None }
    }

    /// NVIDIA's card 0 once more, as another card would be: with memory, modules and streams of its own.
    pub fn hardware_in_a_new_context() -> Self {
        // SAFETY: the functions have these signatures, and `Self::hardware` has loaded and started the driver.
        unsafe {
            let (driver, mut context) = (libloading::Library::new("libcuda.so.1").unwrap(), 0usize);
            let create = driver.get::<unsafe extern "C" fn(*mut usize, u32, i32) -> i32>("cuCtxCreate_v2").unwrap();
            let pop = driver.get::<unsafe extern "C" fn(*mut usize) -> i32>("cuCtxPopCurrent_v2").unwrap();
            assert_eq!(create(&mut context, 0, 0), 0);
            let device = Device::current().unwrap();
            assert_eq!(pop(&mut context), 0);
            Self { device, emulator: None }
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn is_emulated(&self) -> bool {
        self.emulator.is_some()
    }

    /// For injecting faults and reading counts.
    pub fn emulator(&self) -> &Emulator {
        self.emulator.as_ref().expect("an emulated card")
    }

    pub fn target(&self) -> String {
        self.device.info().target.name.clone()
    }

    pub fn keys(&self, families: &[Family], problem: &Problem) -> Vec<Key> {
        families.iter().map(|&family| Key { family, problem: problem.clone(), target: self.target() }).collect()
    }

    /// What `ftgen::load` gives on a machine that has this card.
    pub fn load(&self, model: &Model, options: &Options) -> Experts {
        let setup = self.setup(model, options);
        let bundle = self.bundle(&setup.keys());
        Experts::load_for(setup, model, &bundle, &|_| {}).unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn setup(&self, model: &Model, options: &Options) -> Setup {
        Setup::choose_on(|_| Ok(self.device.clone()), model, options, None).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Default schedules. GPU units hold only their source, which the card compiles when it loads them.
    pub fn bundle(&self, keys: &[Key]) -> Bundle {
        self.bundle_with(keys, &Schedule::default())
    }

    pub fn bundle_with(&self, keys: &[Key], schedule: &Schedule) -> Bundle {
        let unit = |key: &Key| match key.family {
            Family::Cpu => ftgen_codegen::build_unit(key, schedule),
            _ => ftgen_codegen::generate(key, schedule).map(|Generated { source, plan }| Unit {
                key: key.clone(),
                plan,
                source,
                binary: None,
            }),
        };
        Bundle { units: keys.iter().map(|key| unit(key).unwrap_or_else(|error| panic!("{error}"))).collect() }
    }
}

/// Turns `fn name(card: &Card) { .. }` into a test for each emulated card and an ignored one for a real card. A list
/// such as `[cuda_emulated = "sm_90"]` before the function picks the emulated cards.
#[macro_export]
macro_rules! on_cards {
    ([$($test:ident = $architecture:literal),*] $(#[$meta:meta])* fn $name:ident($card:ident: $type:ty) $body:block) => {
        $(#[$meta])*
        fn $name($card: $type) $body

        mod $name {
            $(#[test]
            fn $test() {
                super::$name(&$crate::gpu::Card::emulated($architecture));
            })*

            #[test]
            #[ignore = "needs a GPU"]
            fn hardware() {
                super::$name(&$crate::gpu::Card::hardware());
            }
        }
    };
    ($($(#[$meta:meta])* fn $name:ident($card:ident: $type:ty) $body:block)*) => {$(
        $crate::on_cards! {
            [cuda_emulated = "sm_90", hip_wave64 = "gfx942", hip_wave32 = "gfx1100"]
            $(#[$meta])* fn $name($card: $type) $body
        }
    )*};
}
pub use on_cards;
