use std::path::{Path, PathBuf};

use ftgen_formats::FormatError;

/// Why a model could not be opened or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// No such model, file, tensor, layer or expert.
    #[error("{0}")]
    NotFound(String),
    /// A file is truncated, foreign or contradicts itself.
    #[error("{0}")]
    Malformed(String),
    /// A valid checkpoint that ftgen cannot run, or one past a limit.
    #[error("{0}")]
    Unsupported(String),
    /// The options do not fit the model.
    #[error("{0}")]
    BadOptions(String),
    /// The hub could not be reached, or refused.
    #[error("{0}")]
    Hub(String),
    #[error("interrupted")]
    Interrupted,
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
}

pub type Result<T, E = CheckpointError> = std::result::Result<T, E>;

impl From<FormatError> for CheckpointError {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::BadWeights(message) => Self::Malformed(message),
            FormatError::UnknownFormat { .. } => Self::BadOptions(error.to_string()),
            _ => Self::Unsupported(error.to_string()),
        }
    }
}

impl From<CheckpointError> for ftgen_core::Error {
    fn from(error: CheckpointError) -> Self {
        if matches!(error, CheckpointError::Interrupted) { Self::Interrupted } else { Self::Model(error.to_string()) }
    }
}

impl From<ftgen_core::Error> for CheckpointError {
    fn from(error: ftgen_core::Error) -> Self {
        match error {
            ftgen_core::Error::Interrupted => Self::Interrupted,
            ftgen_core::Error::Io { path, cause } => Self::Io { path, cause },
            error => Self::BadOptions(error.to_string()),
        }
    }
}

impl CheckpointError {
    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// Says where the fault lies.
    pub(crate) fn within(mut self, place: impl std::fmt::Display) -> Self {
        use CheckpointError::{BadOptions, Hub, Malformed, NotFound, Unsupported};
        if let NotFound(text) | Malformed(text) | Unsupported(text) | BadOptions(text) | Hub(text) = &mut self {
            *text = format!("{place}: {text}");
        }
        self
    }
}

/// An error of a kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::CheckpointError::$kind(format!($($message)+)) };
}

/// Returns that error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}
pub(crate) use {error, require};
