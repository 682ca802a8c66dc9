//! Experts that do not fit in RAM: a packed file for each layer, in a folder that the user has named for them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ftgen::{Error, Model, Options, Result};
use ftgen_core::os::process::mapping_at;
use ftgen_core::{Size, disk};
use ftgen_runtime::load;
use ftgen_runtime::store::Records;

use crate::layer::{Layer, record_bytes};
use crate::report;

/// Each layer's records on disk. The files that the folder lacks are written first.
pub fn records(layers: &[Arc<Layer>], budget: usize) -> Result<Vec<Result<Arc<Records>>>> {
    let size = Size(record_bytes(layers));
    let Some(folder) = std::env::var_os("FTGEN_PACKED_COPY").filter(|folder| !folder.is_empty()) else {
        return Err(Error::Memory(format!(
            "the experts' {size} do not fit in {} of RAM. With `ftgen exec --packed-copy FOLDER`, ftgen writes {size} to \
             that folder once, and reads them from there",
            Size(budget as u64)
        )));
    };
    let folder = PathBuf::from(folder);
    let paths = layers.iter().map(|layer| path_of(layer, &folder)).collect::<Result<Vec<_>>>()?;
    let missing = layers.iter().zip(&paths).filter(|(_, path)| !path.exists());
    if let bytes @ 1.. = record_bytes(missing.map(|(layer, _)| layer)) {
        report::note(format!("writes {} of packed experts to {}", Size(bytes), folder.display()));
        std::fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
    }
    let mut options = Options::default();
    options.host_bytes = Some(budget);
    let open = |(layer, path): (&Arc<Layer>, &PathBuf)| {
        if !path.exists() {
            layer.write_packed(path)?;
        }
        // llama.cpp has read the file's pages ahead, and so has writing the copy.
        layer.give_mapped_pages_back();
        let records = load::records(&Model::open(path)?, &options, &|_| {})?.remove(0);
        let other = || Error::Model(format!("{} holds another layer; remove it", path.display()));
        if records.spec == *layer.spec() { Ok(records) } else { Err(other()) }
    };
    Ok(layers.iter().zip(&paths).map(open).collect())
}

/// The name follows from the version of the model's file and the tensors' places in it, so a copy is never stale.
fn path_of(layer: &Layer, folder: &Path) -> Result<PathBuf> {
    let (mut identity, mut stem) = (format!("{:?}", layer.spec()), PathBuf::new());
    for address in layer.addresses() {
        let unmapped = || Error::Memory("experts can stay on disk only if llama.cpp maps the model".into());
        // A private mapping may differ from its file.
        let mapping = mapping_at(address).filter(|mapping| mapping.is_shared);
        let (path, offset) = mapping.and_then(|mapping| mapping.file).ok_or_else(unmapped)?;
        let file = path.metadata().map_err(Error::io(&path))?;
        identity += &format!("{:?}", (&path, file.ino(), file.len(), file.mtime(), file.mtime_nsec(), offset));
        stem = path.file_stem().unwrap_or_default().into();
    }
    let stem: String = stem.to_string_lossy().chars().take(48).collect();
    Ok(folder.join(format!("{stem}-{}.ftgen", &disk::digest(identity.as_bytes())[..24])))
}
