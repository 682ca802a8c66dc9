//! What the C and Python interfaces, the plug-ins and the commands share: options and reports as JSON.

use std::path::PathBuf;

use ftgen_runtime::cpu::placement::Placement;
pub use ftgen_runtime::step::{floats, ids};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Bundle, Dtype, Error, Experts, Handover, LayerConfig, Model, ModelOptions, Options, Progress, Result};

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports have only plain data")
}

/// The type with this number.
pub fn dtype(number: u32) -> Result<Dtype> {
    let all = [Dtype::F32, Dtype::F16, Dtype::Bf16, Dtype::I32, Dtype::I64];
    all.into_iter().find(|&dtype| dtype as u32 == number).ok_or_else(|| Error::Input(format!("{number} is no dtype")))
}

/// One JSON object with the members of [`ModelOptions`] and [`Options`], and `bundle`, a folder.
pub struct Settings {
    pub model: ModelOptions,
    pub run: Options,
    bundle: Option<PathBuf>,
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let mut given: Map<String, Value> =
            serde_json::from_str(text).map_err(|error| Error::Input(format!("options: {error}")))?;
        let bundle = given.remove("bundle").unwrap_or_default();
        let bundle =
            serde_json::from_value(bundle).map_err(|error| Error::Input(format!("options: bundle: {error}")))?;
        if !given.contains_key("max_decode_tokens") {
            given.entry("tuned_decode_tokens").or_insert(true.into());
        }
        let model_members = serde_json::to_value(ModelOptions::default()).expect("options are plain data");
        let (for_model, for_run) = given.into_iter().partition(|(name, _)| model_members.get(name).is_some());
        Ok(Self { model: parse_members(for_model)?, run: parse_members(for_run)?, bundle })
    }

    /// Opens a model, on the threads that the options allow.
    pub fn open(&self, model: &str) -> Result<Model> {
        Placement::from(&self.run).resolve()?.load(|| Model::open_with(model, &self.model))
    }

    pub fn load(&self, model: &Model) -> Result<Experts> {
        self.load_with_progress(model, &|_, _, _| {})
    }

    /// Calls `progress(stage, done, total)` from other threads. It counts kernels while `compiling`, and else bytes.
    pub fn load_with_progress(
        &self,
        model: &Model,
        progress: &(dyn Fn(&'static str, u64, u64) + Sync),
    ) -> Result<Experts> {
        let reading = |Progress { stage, done, total, .. }| progress(stage, done, total);
        let compiling = |done: usize, total: usize| progress("compiling", done as u64, total as u64);
        match &self.bundle {
            Some(folder) => Experts::load_with_progress(model, &Bundle::open(folder)?, &self.run, &reading),
            None => crate::kernels::compile_and_load(model, &self.run, &compiling, &reading),
        }
    }

    /// A hand-over with the layers of a `config.json`, or with none.
    pub fn handover(&self, config: Option<&str>) -> Result<Handover> {
        config.map_or_else(|| Ok(Handover::new()), |config| Handover::from_config(config, &self.model, &self.run))
    }
}

/// serde does not say which member is wrong, so each is tried alone.
fn parse_members<T: DeserializeOwned>(members: Map<String, Value>) -> Result<T> {
    for (name, value) in &members {
        let alone = serde_json::from_value::<T>(Map::from_iter([(name.clone(), value.clone())]).into());
        alone.map_err(|error| Error::Input(format!("options: {}: {error}", name.escape_debug())))?;
    }
    serde_json::from_value(members.into()).map_err(|error| Error::Input(format!("options: {error}")))
}

/// `options` is the text of [`Settings`].
pub fn load(model: &str, options: &str) -> Result<Experts> {
    let settings = Settings::parse(options)?;
    settings.load(&settings.open(model)?)
}

/// From a JSON object with its members.
pub fn layer_config(text: &str) -> Result<LayerConfig> {
    serde_json::from_str(text).map_err(|error| Error::Input(format!("the layer: {error}")))
}

/// What a plug-in has done inside an engine. `ftgen exec` adds up those of a command's processes.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct EngineReport {
    /// The expert blocks that ftgen has computed.
    pub steps: u64,
    pub declined: Vec<Declined>,
    /// Every other line that was printed as a warning.
    pub notes: Vec<String>,
    /// A [`crate::Report`] for each model and place.
    pub instances: Vec<Value>,
}

/// A layer that was left to the engine.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Declined {
    pub layer: Option<usize>,
    pub reason: String,
}
