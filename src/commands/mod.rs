//! One file a subcommand. Each has `Arguments` and `run`.

mod arguments;
mod completions;
mod output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Completions(arguments) => completions::run(arguments),
        }
    }
}
