use std::path::{Path, PathBuf};

/// Why a call failed. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or an option is wrong.
    #[error("{0}")]
    Input(String),
    /// The model cannot be read or is not supported.
    #[error("{0}")]
    Model(String),
    /// The bundle is damaged, too new, or lacks the kernels for this model or processor.
    #[error("{0}")]
    Bundle(String),
    /// The machine lacks something that was asked for: a GPU, an instruction set, a library.
    #[error("{0}")]
    Unavailable(String),
    /// The experts or the cache do not fit.
    #[error("{0}")]
    Memory(String),
    /// A kernel could not be generated or compiled.
    #[error("{0}")]
    Compile(String),
    /// The GPU or its driver reported a fault.
    #[error("{0}")]
    Device(String),
    /// A CPU worker panicked or missed its deadline.
    #[error("{0}")]
    Worker(String),
    /// The caller asked for the work to stop, as Python's Ctrl-C does.
    #[error("interrupted")]
    Interrupted,
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system reported.
        cause: std::io::Error,
    },
}

/// The result of a call into ftgen.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// For `map_err`: attaches the path to an I/O error.
    #[doc(hidden)]
    pub fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

impl From<ftgen_formats::FormatError> for Error {
    fn from(error: ftgen_formats::FormatError) -> Self {
        Self::Model(error.to_string())
    }
}
