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

/// UTF-8, unless a byte-order mark says otherwise.
fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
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

/// Whether a value asks for anything: it is not null, false, zero or empty, nor made of such.
pub(crate) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(_) => value.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(is_set),
        Value::Object(members) => members.values().any(is_set),
    }
}

/// For a message.
pub(crate) fn brief(value: &Value) -> String {
    const MOST_CHARACTERS: usize = 60;
    let text = value.to_string();
    if text.chars().count() <= MOST_CHARACTERS { text } else { format!("{text:.MOST_CHARACTERS$}...") }
}

/// Every key and its value, at any depth.
pub(crate) fn members(value: &Value) -> Vec<(&str, &Value)> {
    match value {
        Value::Object(object) => {
            object.iter().flat_map(|(key, value)| [(key.as_str(), value)].into_iter().chain(members(value))).collect()
        }
        Value::Array(items) => items.iter().flat_map(members).collect(),
        _ => Vec::new(),
    }
}

/// Every value under this key, at any depth.
pub(crate) fn values_under<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    members(value).into_iter().filter(|(own, _)| *own == key).map(|(_, value)| value).collect()
}
