//! JSON files as Python and editors write them.

use serde_json::{Map, Value};

use crate::Result;
use crate::error::{error, require};
use crate::file::{Data, Folder};

/// Shard indexes of the largest models have some tens of megabytes.
const MAX_BYTES: usize = 256 << 20;

pub(crate) type Object = Map<String, Value>;

/// `None` if the folder has no such file.
pub(crate) fn find(folder: &dyn Folder, name: &str) -> Result<Option<Object>> {
    let Some(file) = folder.find(name)? else { return Ok(None) };
    file.download(&|_| {})?;
    read(&*file).map(Some).map_err(|error| error.within(name))
}

pub(crate) fn read(file: &dyn Data) -> Result<Object> {
    require!(file.len() <= MAX_BYTES as u64, Unsupported, "{} bytes of JSON; the limit is {MAX_BYTES}", file.len());
    parse(&decode(&file.head(MAX_BYTES)?))
}

pub(crate) fn parse(text: &str) -> Result<Object> {
    serde_json::from_str(&quote_non_finite(text)).map_err(|cause| error!(Malformed, "not a JSON object: {cause}"))
}

/// Whether a file that starts like this is meant as a JSON object.
pub(crate) fn starts_an_object(head: &[u8]) -> bool {
    decode(head).trim_start().starts_with('{')
}

/// UTF-8, or UTF-16 under its byte-order mark. No text that is kept needs more than ASCII.
fn decode(bytes: &[u8]) -> String {
    let wide = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, units @ ..] => wide(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => wide(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8_lossy(text).into_owned(),
    }
}

/// Python writes `NaN` and `Infinity` bare, which JSON forbids. As strings, [`number`] still reads them.
fn quote_non_finite(text: &str) -> String {
    let (mut quoted, mut copied) = (String::with_capacity(text.len()), 0);
    let (mut in_string, mut escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'-' | b'I' | b'N' if !in_string && at >= copied => {
                if let Some(word) = ["-Infinity", "Infinity", "NaN"].iter().find(|word| text[at..].starts_with(**word))
                {
                    quoted.extend([&text[copied..at], "\"", word, "\""]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    quoted + &text[copied..]
}

/// A number, also in quotes or in the wrapper that transformers puts around infinities.
pub(crate) fn number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.trim().parse().ok(),
        Value::Object(wrapper) => number(wrapper.get("__float__")?),
        _ => value.as_f64(),
    }
}

/// A whole number that is not negative, however it is written.
pub(crate) fn count(value: &Value) -> Option<usize> {
    number(value).filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

/// Every value under this key, at any depth.
pub(crate) fn values_under<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    let (own, children): (_, Vec<_>) = match value {
        Value::Object(object) => (object.get(key), object.values().collect()),
        Value::Array(items) => (None, items.iter().collect()),
        _ => return Vec::new(),
    };
    own.into_iter().chain(children.into_iter().flat_map(|child| values_under(child, key))).collect()
}
