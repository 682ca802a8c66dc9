//! Works out what a model's name stands for.

use std::path::Path;
use std::sync::Arc;

use ftgen_core::disk::folder_of;

use crate::config::Config;
use crate::error::{error, require};
use crate::file::{Data, Folder, LocalFile, LocalFolder};
use crate::model::Weights;
use crate::plan::Expectation;
use crate::presets::Preset;
use crate::synthetic::synthetic;
use crate::{CheckpointError, Description, HubName, Model, ModelOptions, Provenance, Result};
use crate::{gguf, json, packed, preset_names, safetensors};

impl Model {
    /// Opens a folder, a GGUF or packed file, a bare `config.json`, a preset or a hub id. Reads headers alone.
    pub fn open(name: &str, options: &ModelOptions) -> Result<Self> {
        let path = Path::new(name);
        // A folder named like a preset may well be the bundle that was built from it.
        let preset = Preset::named(name).filter(|_| !path.is_file() && !holds_a_model(path));
        let model = match preset {
            Some(preset) => preset.open(options),
            None if path.is_dir() => open_folder(path, options),
            None if path.exists() || path.is_symlink() => open_file(path, options),
            None => open_remote(&HubName::parse(name).ok_or_else(|| unknown(name))?, options),
        };
        model.and_then(|model| model.check_format(options)?.with_adapter(options)).map_err(|error| error.within(name))
    }

    /// The names that open each model, if this one stands for a folder or a repository of several GGUF models.
    pub fn choices(name: &str, options: &ModelOptions) -> Result<Vec<String>> {
        let (folder, stem): (Box<dyn Folder>, _) = match HubName::parse(name) {
            _ if Path::new(name).is_dir() => {
                (Box::new(LocalFolder(name.into())), name.trim_end_matches('/').to_owned())
            }
            Some(hub @ HubName { file: None, tag: None, .. }) if !Path::new(name).exists() => {
                (hub_folder(&hub, options)?, hub.repository)
            }
            _ => return Ok(Vec::new()),
        };
        // Not every mirror lists its files, and a model with a config.json needs no list.
        let names = folder.names().unwrap_or_default();
        let models = if names.iter().any(|name| name.ends_with(".safetensors")) {
            Vec::new()
        } else {
            gguf::models_among(names)
        };
        Ok(models.iter().filter(|_| models.len() > 1).map(|model| format!("{stem}/{model}")).collect())
    }

    /// `format` chooses synthetic weights' formats. Stored weights are never converted.
    fn check_format(self, options: &ModelOptions) -> Result<Self> {
        let Some(wanted) = options.format.as_ref().filter(|_| !matches!(self.weights, Weights::Synthetic { .. }))
        else {
            return Ok(self);
        };
        match self.layers().iter().map(|layer| layer.spec.format_name()).find(|own| !own.eq_ignore_ascii_case(wanted)) {
            Some(own) => Err(error!(
                BadOptions,
                "its weights are {own} and run as stored; the option `format` is for models without weights"
            )),
            None => Ok(self),
        }
    }
}

fn unknown(name: &str) -> CheckpointError {
    let presets = preset_names().collect::<Vec<_>>().join(", ");
    let hint = if name.contains('/') { String::new() } else { format!(", and no preset; the presets are {presets}") };
    error!(NotFound, "{name:?} is no file or folder{hint}")
}

fn holds_a_model(folder: &Path) -> bool {
    let has_gguf = || LocalFolder(folder.to_owned()).names().is_ok_and(|names| !gguf::models_among(names).is_empty());
    folder.join(safetensors::CONFIG).exists() || has_gguf()
}

fn open_folder(path: &Path, options: &ModelOptions) -> Result<Model> {
    let folder = LocalFolder(path.to_owned());
    let (shards, others): (Vec<_>, _) = folder.names()?.into_iter().partition(|name| name.ends_with(".safetensors"));
    let ggufs = gguf::models_among(others);
    match &ggufs[..] {
        [name] if shards.is_empty() => open_file(&path.join(name), options).map_err(|error| error.within(name)),
        [_, _, ..] if shards.is_empty() => {
            Err(error!(BadOptions, "it holds several GGUF models; name one of {ggufs:?}"))
        }
        _ => safetensors::open(&folder, &shards, options),
    }
}

/// By its contents. The extension only picks the message for broken JSON.
fn open_file(path: &Path, options: &ModelOptions) -> Result<Model> {
    let file: Arc<dyn Data> = Arc::new(LocalFile::open(path)?);
    let folder = folder_of(path);
    let head = file.head(4096)?;
    let mut model = if head.starts_with(packed::MAGIC) {
        packed::open(path, options)?
    } else if head.starts_with(gguf::MAGIC) {
        gguf::open(&LocalFolder(folder.to_owned()), &file.name(), &file, options)?
    } else if safetensors::starts_a_file(&head) {
        let model = open_folder(folder, options)?;
        let own = model.is_read_from(&path.canonicalize().map_err(CheckpointError::io(path))?);
        require!(own, BadOptions, "it is no shard of the model in its folder; name that folder instead");
        model
    } else if json::starts_an_object(&head) || file.name().ends_with(".json") {
        open_config(&Config::new(json::read(&*file)?)?, options)?
    } else {
        return Err(error!(Malformed, "this is not a GGUF file, a safetensors file, a packed file or a config.json"));
    };
    model.sources.extend(file.path().map(Into::into));
    Ok(model)
}

fn open_config(config: &Config, options: &ModelOptions) -> Result<Model> {
    let outlines = config.outlines(options)?;
    let (used, kv_cache) =
        (Provenance { keys: config.used_keys(), ..Provenance::default() }, config.kv_cache(outlines.len()));
    let outlines = outlines.into_iter().enumerate().filter(|(_, outline)| outline.expectation != Expectation::Dense);
    let model = synthetic(&config.architecture, outlines, ("bf16", config.family().biased), options)?;
    Ok(model.described(Description { used, kv_cache, other_weights: None }))
}

fn open_remote(name: &HubName, options: &ModelOptions) -> Result<Model> {
    let folder = hub_folder(name, options)?;
    let open_gguf = |name: &str| {
        let absent = || error!(NotFound, "there is no such file in the repository or, offline, in the cache");
        gguf::open(&*folder, name, &folder.find(name)?.ok_or_else(absent)?, options)
    };
    if let Some(file) = &name.file {
        return open_gguf(file);
    }
    if name.tag.is_some() {
        return open_gguf(&name.choose(&gguf::models_among(folder.names()?))?);
    }
    safetensors::open(&*folder, &[], options).or_else(|error| {
        // A repository of GGUF files may have a config.json too.
        let names =
            if matches!(error, CheckpointError::NotFound(_)) { folder.names().unwrap_or_default() } else { Vec::new() };
        let has_shards = names.iter().any(|name| name.ends_with(".safetensors"));
        match gguf::models_among(names) {
            models if models.is_empty() || has_shards => Err(error),
            models => open_gguf(&name.choose(&models)?),
        }
    })
}

#[cfg(feature = "hub")]
fn hub_folder(name: &HubName, options: &ModelOptions) -> Result<Box<dyn Folder>> {
    let revision = options.revision.as_deref().or(name.revision.as_deref()).unwrap_or("main");
    Ok(Box::new(crate::hub::Snapshot::new(&name.repository, revision)?))
}

#[cfg(not(feature = "hub"))]
fn hub_folder(_: &HubName, _: &ModelOptions) -> Result<Box<dyn Folder>> {
    Err(error!(NotFound, "no such file or folder, and this build cannot reach the hub"))
}
