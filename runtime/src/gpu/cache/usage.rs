//! How often each expert was routed to. It sizes the pools and fills them at start-up.

use std::path::Path;

use ftgen_core::output::Output;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Usage {
    version: u32,
    /// Per loaded layer and owned expert.
    uses: Vec<Vec<u64>>,
}

pub fn write(output: Output, uses: Vec<Vec<u64>>) -> Result<()> {
    let text = serde_json::to_vec(&Usage { version: VERSION, uses }).expect("numbers always serialize");
    output.write(&text)
}

/// `owned` has each layer's count of experts.
pub fn read(path: &Path, owned: impl Iterator<Item = usize>) -> Result<Vec<Vec<u64>>> {
    let refuse = |reason: String| Error::Input(format!("{} is no usable expert-use profile: {reason}", path.display()));
    let file = std::io::BufReader::new(std::fs::File::open(path).map_err(Error::io(path))?);
    let Usage { version, uses } = serde_json::from_reader(file).map_err(|error| refuse(error.to_string()))?;
    if version != VERSION {
        return Err(refuse(format!("its version is {version}, and this ftgen reads {VERSION}")));
    }
    if !uses.iter().map(Vec::len).eq(owned) {
        return Err(refuse("it was recorded with other layers or experts".into()));
    }
    Ok(uses)
}
