/// Why a format, a layer or its weights were refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    #[error("unknown format {name:?}; the formats are {known}")]
    UnknownFormat { name: String, known: String },
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    BadWeights(String),
}

pub type Result<T, E = FormatError> = std::result::Result<T, E>;

/// Refuses with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::FormatError::Unsupported(format!($($message)+)));
        }
    };
}
pub(crate) use require;
