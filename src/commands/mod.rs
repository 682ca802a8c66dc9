//! One file a subcommand. Each has `Arguments` and `run`.

mod arguments;
mod bench;
mod completions;
mod output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure the kernels, the cache and the machine
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Bench(benchmark) => benchmark.run(),
            Self::Completions(arguments) => completions::run(arguments),
        }
    }
}
