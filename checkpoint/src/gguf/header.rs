//! A GGUF file's keys and tensor table. Every count is checked against the bytes that remain before it is used.

use std::sync::Arc;

use serde_json::Value;

use crate::Result;
use crate::error::{error, require};
use crate::file::Data;
use crate::json::{self, Object};
use crate::model::MAX_LAYERS;
use crate::tensor::{Kind, Tensor};

pub(crate) const MAGIC: &[u8] = b"GGUF";
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_NAME_BYTES: u64 = 65_535;
const MAX_DIMENSIONS: u32 = 4;
/// Tokenizers take some tens of megabytes.
const MAX_HEADER_BYTES: u64 = 1 << 30;
/// A remote file takes a request for each.
const CHUNK_BYTES: u64 = 2 << 20;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Stands for a value that is too long to bear on the experts.
const SKIPPED: &str = "(too long)";

pub(super) struct Header {
    pub keys: Object,
    pub tensors: Vec<Tensor>,
    pub files: Vec<Arc<dyn Data>>,
}

impl Header {
    pub fn read(file: &Arc<dyn Data>) -> Result<Self> {
        require!(file.head(64)?.starts_with(MAGIC), Malformed, "this is not a GGUF file");
        let mut reader = Reader { file: &**file, position: MAGIC.len() as u64, chunk: Vec::new(), chunk_start: 0 };
        let version = reader.u32()?;
        require!(!matches!(version.swap_bytes(), 2 | 3), Unsupported, "this GGUF file is big-endian");
        require!(matches!(version, 2 | 3), Unsupported, "GGUF version {version}; ftgen reads versions 2 and 3");
        let (tensors, keys) = (reader.count("tensors", MAX_TENSORS)?, reader.count("keys", MAX_KEYS)?);
        let keys = (0..keys).map(|_| Ok((reader.name()?, reader.value()?))).collect::<Result<_>>()?;
        let mut tensors: Vec<_> = (0..tensors).map(|_| reader.tensor(file)).collect::<Result<_>>()?;
        let mut header = Self { keys, tensors: Vec::new(), files: vec![file.clone()] };

        let alignment = header.count("general.alignment")?.unwrap_or(32) as u64;
        let usable = alignment.is_power_of_two() && alignment <= MAX_HEADER_BYTES;
        require!(usable, Malformed, "the alignment {alignment} is no small power of two");
        let start = reader.position.next_multiple_of(alignment);
        tensors.sort_by_key(|(_, tensor)| tensor.offset);
        let architecture = header.keys.get("general.architecture").and_then(Value::as_str);
        super::types::resolve(&mut tensors, architecture.unwrap_or_default(), alignment)?;
        let mut end = 0;
        for (_, mut tensor) in tensors {
            tensor.offset = tensor.offset.saturating_add(start);
            require!(tensor.offset >= end, Malformed, "the tensor {:?} overlaps another", tensor.name);
            end = tensor.offset.saturating_add(tensor.bytes as u64);
            header.tensors.push(tensor);
        }
        file.require_len(end)?;
        Ok(header)
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        let wrong = |value| error!(Malformed, "the key {key:?} is {}, not a count", json::brief(value));
        self.keys.get(key).map(|value| json::count(value).ok_or_else(|| wrong(value))).transpose()
    }
}

struct Reader<'a> {
    file: &'a dyn Data,
    position: u64,
    chunk: Vec<u8>,
    chunk_start: u64,
}

impl Reader<'_> {
    fn skip(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        self.file.require_len(self.position)?;
        require!(
            self.position <= MAX_HEADER_BYTES,
            Unsupported,
            "the header passes {MAX_HEADER_BYTES} bytes, the limit"
        );
        Ok(())
    }

    /// At most a chunk.
    fn take(&mut self, bytes: usize) -> Result<&[u8]> {
        let start = self.position;
        self.skip(bytes as u64)?;
        if self.position > self.chunk_start + self.chunk.len() as u64 {
            self.chunk = self.file.read(start, CHUNK_BYTES.min(self.file.len() - start) as usize)?.into_owned();
            self.chunk_start = start;
        }
        Ok(&self.chunk[(start - self.chunk_start) as usize..][..bytes])
    }

    fn unsigned(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.unsigned(8)?;
        require!(count <= limit, Malformed, "the header claims {count} {what}; the limit is {limit}");
        Ok(count)
    }

    fn text(&mut self, bytes: u64) -> Result<String> {
        Ok(String::from_utf8_lossy(self.take(bytes as usize)?).into_owned())
    }

    fn name(&mut self) -> Result<String> {
        let bytes = self.count("bytes in a name", MAX_NAME_BYTES)?;
        self.text(bytes)
    }

    fn number(&mut self, kind: u32) -> Result<Value> {
        let bytes = number_bytes(kind)?;
        let (bits, spare) = (self.unsigned(bytes)?, 64 - 8 * bytes);
        // JSON has no infinities, but `json::number` reads them from text.
        let real = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
        Ok(match kind {
            1 | 3 | 5 | 11 => ((bits << spare) as i64 >> spare).into(),
            6 => real(f32::from_bits(bits as u32).into()),
            12 => real(f64::from_bits(bits)),
            _ => bits.into(),
        })
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            STRING => match self.unsigned(8)? {
                bytes @ ..=256 => self.text(bytes).map(Value::from),
                bytes => self.skip(bytes).map(|()| SKIPPED.into()),
            },
            ARRAY => self.array(),
            kind => self.number(kind),
        }
    }

    /// One number stands for all layers.
    fn array(&mut self) -> Result<Value> {
        let (kind, count) = (self.u32()?, self.count("items in an array", 1 << 26)?);
        if kind == STRING {
            (0..count).try_for_each(|_| self.unsigned(8).and_then(|bytes| self.skip(bytes)))?;
        } else if count > MAX_LAYERS as u64 {
            self.skip(count * number_bytes(kind)? as u64)?;
        } else {
            return if count == 1 { self.number(kind) } else { (0..count).map(|_| self.number(kind)).collect() };
        }
        Ok(SKIPPED.into())
    }

    /// With its type id, which is yet to give it a kind and a size. Its offset counts from the start of the data.
    fn tensor(&mut self, file: &Arc<dyn Data>) -> Result<(u32, Tensor)> {
        let (name, dimensions) = (self.name()?, self.u32()?);
        require!(dimensions <= MAX_DIMENSIONS, Malformed, "the tensor {name:?} has {dimensions} dimensions");
        let mut shape = (0..dimensions).map(|_| Ok(self.unsigned(8)? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (id, offset) = (self.u32()?, self.unsigned(8)?);
        Ok((id, Tensor { name, kind: Kind::U8, shape, file: file.clone(), offset, bytes: 0 }))
    }
}

fn number_bytes(kind: u32) -> Result<usize> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => Err(error!(Malformed, "the header has a value of the unknown type {kind}")),
    }
}
