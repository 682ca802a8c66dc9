//! Errors and panics, as values that C can hold.

use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Why a call failed.
pub struct Error {
    code: Code,
    message: CString,
}

/// The kinds of failure. Later releases may add more.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Code {
    /// The kind of NULL, which is no error.
    None = 0,
    Input,
    Model,
    Bundle,
    Unavailable,
    Memory,
    Compile,
    Device,
    Worker,
    Io,
    Internal,
}

/// Runs the body of an exported function, and lets no panic out.
pub fn guard(body: impl FnOnce() -> ftgen::Result<()>) -> Option<Box<Error>> {
    let (code, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.err().map(|error| (code_of(&error), error.to_string()))?,
        Err(_) => (Code::Internal, "ftgen panicked; standard error has the details".to_owned()),
    };
    Some(Box::new(Error { code, message: c_string(&message) }))
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

fn code_of(error: &ftgen::Error) -> Code {
    match error {
        ftgen::Error::Input(_) => Code::Input,
        ftgen::Error::Model(_) => Code::Model,
        ftgen::Error::Bundle(_) => Code::Bundle,
        ftgen::Error::Unavailable(_) => Code::Unavailable,
        ftgen::Error::Memory(_) => Code::Memory,
        ftgen::Error::Compile(_) => Code::Compile,
        ftgen::Error::Device(_) => Code::Device,
        ftgen::Error::Worker(_) => Code::Worker,
        ftgen::Error::Io { .. } => Code::Io,
        _ => Code::Internal,
    }
}

/// The error's kind.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_error_kind(error: Option<&Error>) -> Code {
    error.map_or(Code::None, |error| error.code)
}

/// The cause and the remedy; valid until the error is freed. That of NULL is empty.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_error_message(error: Option<&Error>) -> *const c_char {
    error.map_or(c"", |error| &error.message).as_ptr()
}

/// Frees an error. NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn ftgen_error_free(error: Option<Box<Error>>) {
    drop(error);
}
