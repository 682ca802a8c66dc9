//! What a tensor's type id means. Forks have given the ids that ggml took last to types of their own.

use std::collections::BTreeSet;

use ftgen_formats::{Float, GgmlType};

use crate::Result;
use crate::error::error;
use crate::tensor::{Kind, Tensor};

const FIRST_CONTESTED_ID: u32 = 40;

fn kind_of(id: u32, architecture: &str) -> Kind {
    match id {
        0 => Kind::Float(Float::F32),
        1 => Kind::Float(Float::F16),
        4 if architecture == "gptoss" => Kind::Ggml(&GgmlType::OLLAMA_MXFP4),
        30 => Kind::Float(Float::Bf16),
        43 => Kind::Float(Float::E4m3),
        133..=158 | 202..=399 => Kind::Other(format!("the type id {id}, from the fork ik_llama.cpp")),
        44.. => Kind::Other(format!("the unknown type id {id}, from a fork or a newer ggml")),
        _ => {
            let known = GgmlType::ALL.iter().find(|kind| kind.id == id);
            known.map_or_else(|| Kind::Other(format!("the type id {id}")), Kind::Ggml)
        }
    }
}

/// Gives each tensor the kind and the size of its id. They are sorted by their offsets.
pub(super) fn resolve(tensors: &mut [(u32, Tensor)], architecture: &str, alignment: u64) -> Result<()> {
    let mut foreign = BTreeSet::new();
    for (index, (id, tensor)) in tensors.iter().enumerate().filter(|(_, (id, _))| *id >= FIRST_CONTESTED_ID) {
        let room = tensors.get(index + 1).map(|(_, next)| next.offset - tensor.offset);
        let fits =
            |bytes: usize| room.is_none_or(|room| room.checked_sub(bytes as u64).is_some_and(|gap| gap < alignment));
        let kind = kind_of(*id, architecture);
        if !matches!(kind, Kind::Other(_)) && !kind.bytes(&tensor.shape).is_some_and(fits) {
            foreign.insert(*id);
        }
    }
    for (id, Tensor { name, kind, shape, bytes, .. }) in tensors {
        *kind = kind_of(*id, architecture);
        if foreign.contains(id) {
            *kind = Kind::Other(format!("the type id {id} as some fork uses it, with another size than ggml's"));
        }
        let size = if matches!(kind, Kind::Other(_)) { Some(0) } else { kind.bytes(shape) };
        *bytes =
            size.ok_or_else(|| error!(Malformed, "the tensor {name:?} has {kind}, which cannot fill {shape:?}"))?;
    }
    Ok(())
}
