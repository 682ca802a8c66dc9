//! Works out what a model's name stands for.

use std::collections::BTreeSet;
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
use crate::{CheckpointError, Model, ModelOptions, Result, gguf, json, packed, preset_names, safetensors};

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
            None => return open_remote(name, options),
        };
        model.and_then(|model| model.check_format(options)).map_err(|error| error.within(name))
    }

    /// `--format` chooses synthetic weights' formats. Stored weights are never converted.
    fn check_format(self, options: &ModelOptions) -> Result<Self> {
        let Some(wanted) = options.format.as_ref().filter(|_| !matches!(self.weights, Weights::Synthetic { .. }))
        else {
            return Ok(self);
        };
        match self.layers().iter().map(|layer| layer.spec.format_name()).find(|own| !own.eq_ignore_ascii_case(wanted)) {
            Some(own) => Err(error!(
                BadOptions,
                "its weights are {own} and run as stored; --format is for models without weights"
            )),
            None => Ok(self),
        }
    }
}

fn file_names(folder: &Path, extension: &str) -> Result<Vec<String>> {
    let entries = folder.read_dir().map_err(CheckpointError::io(folder))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    // macOS leaves a hidden twin of each file on foreign disks.
    let names: BTreeSet<_> = names.filter(|name| name.ends_with(extension) && !name.starts_with('.')).collect();
    Ok(names.into_iter().collect())
}

fn holds_a_model(folder: &Path) -> bool {
    folder.join(safetensors::CONFIG).exists() || file_names(folder, ".gguf").is_ok_and(|names| !names.is_empty())
}

fn open_folder(folder: &Path, options: &ModelOptions) -> Result<Model> {
    let (shards, mut ggufs) = (file_names(folder, ".safetensors")?, file_names(folder, ".gguf")?);
    ggufs.retain(|name| !name.starts_with("mmproj"));
    ggufs.dedup_by(|a, b| gguf::shard_stem(a).is_some_and(|stem| gguf::shard_stem(b) == Some(stem)));
    match &ggufs[..] {
        [name] if shards.is_empty() => open_file(&folder.join(name), options).map_err(|error| error.within(name)),
        [_, _, ..] if shards.is_empty() => {
            Err(error!(BadOptions, "it holds several GGUF models; name one of {ggufs:?}"))
        }
        _ => safetensors::open(&LocalFolder(folder.to_owned()), &shards, options),
    }
}

/// By its contents. The extension only picks the message for broken JSON.
fn open_file(path: &Path, options: &ModelOptions) -> Result<Model> {
    let file: Arc<dyn Data> = Arc::new(LocalFile::open(path)?);
    let folder = folder_of(path);
    let head = file.head(4096)?;
    if head.starts_with(packed::MAGIC) {
        packed::open(path, options)
    } else if head.starts_with(gguf::MAGIC) {
        gguf::open(&LocalFolder(folder.to_owned()), &file.name(), &file, options)
    } else if safetensors::starts_a_file(&head) {
        let model = open_folder(folder, options)?;
        let own = model.is_read_from(&path.canonicalize().map_err(CheckpointError::io(path))?);
        require!(own, BadOptions, "it is no shard of the model in its folder; name that folder instead");
        Ok(model)
    } else if json::starts_an_object(&head) || file.name().ends_with(".json") {
        let config = Config::new(json::read(&*file)?)?;
        let outlines = config.outlines(options)?.into_iter().enumerate();
        let outlines = outlines.filter(|(_, outline)| outline.expectation != Expectation::Dense);
        synthetic(&config.architecture, outlines, ("bf16", config.family.is_some_and(|family| family.biased)), options)
    } else {
        Err(error!(Malformed, "this is not a GGUF file, a safetensors file, a packed file or a config.json"))
    }
}

fn open_remote(name: &str, options: &ModelOptions) -> Result<Model> {
    let Some((repository, file)) = split_hub_id(name) else {
        let presets = preset_names().collect::<Vec<_>>().join(", ");
        let hint =
            if name.contains('/') { String::new() } else { format!(", and no preset; the presets are {presets}") };
        return Err(error!(NotFound, "{name:?} is no file or folder{hint}"));
    };
    let open = || {
        let folder = hub_folder(repository, options)?;
        let Some(name) = file else { return safetensors::open(&*folder, &[], options) };
        let file = folder
            .find(name)?
            .ok_or_else(|| error!(NotFound, "there is no such file in the repository or, offline, in the cache"))?;
        gguf::open(&*folder, name, &file, options)
    };
    open().and_then(|model| model.check_format(options)).map_err(|error| error.within(name))
}

/// `owner/model`, or `owner/model/path.gguf`. What looks like a mistyped path never goes to the hub.
fn split_hub_id(name: &str) -> Option<(&str, Option<&str>)> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let words: Vec<_> = name.split('/').collect();
    let [owner, model, path @ ..] = &words[..] else { return None };
    let is_file = [".gguf", ".json", ".safetensors", ".ftgen"].iter().any(|extension| model.ends_with(extension));
    let (repository, file) = name.split_at(owner.len() + 1 + model.len());
    let plausible = words.iter().all(|word| is_word(word)) && !is_file && (path.is_empty() || file.ends_with(".gguf"));
    plausible.then(|| (repository, file.strip_prefix('/')))
}

#[cfg(feature = "hub")]
fn hub_folder(repository: &str, options: &ModelOptions) -> Result<Box<dyn Folder>> {
    Ok(Box::new(crate::hub::Snapshot::new(repository, options.revision.as_deref().unwrap_or("main"))?))
}

#[cfg(not(feature = "hub"))]
fn hub_folder(_: &str, _: &ModelOptions) -> Result<Box<dyn Folder>> {
    Err(error!(NotFound, "no such file or folder, and this build cannot reach the hub"))
}
