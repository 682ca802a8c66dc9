//! One file a subcommand. Each has `Arguments` and `run`.

mod arguments;
mod bench;
mod build;
mod check;
mod completions;
mod doctor;
mod emit;
mod exec;
mod inspect;
pub mod output;
mod pack;
mod plan;
mod precompile;
mod run;
mod tune;
mod verify;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run llama.cpp, another program built on ggml, or `transformers serve`, with its experts on ftgen
    Exec(exec::Arguments),
    /// Say whether a model fits, where its parts would live and how fast it would run, from its headers alone
    Plan(plan::Arguments),
    /// Generate and compile a model's kernels into a bundle, and check it on this machine
    Build(build::Arguments),
    /// Show a model's geometry, activation and formats, from its headers alone
    Inspect(inspect::Arguments),
    /// Run one layer on a batch from a file
    Run(run::Arguments),
    /// Compare every tier and backend that this machine can run with the f64 reference
    Verify(verify::Arguments),
    /// Print one kernel's source or machine code
    Emit(emit::Arguments),
    /// Write the packed experts as one file that opens at once and is shared between processes
    Pack(pack::Arguments),
    /// Show what this machine offers, what is missing, and how to get it
    Doctor(doctor::Arguments),
    /// Measure the kernels, the cache and the machine
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Sweep the schedules of a model's kernels, and keep the winners in the profile
    Tune(tune::Arguments),
    #[command(hide = true)]
    Precompile(precompile::Arguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        // The commands' parallel iterators use rayon's global pool, whose first use panics if no thread can start.
        if !matches!(self, Self::Exec(_))
            && std::thread::Builder::new().spawn(|| {}).map(|thread| thread.join()).is_err()
        {
            rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()?;
        }
        match self {
            Self::Exec(arguments) => exec::run(arguments),
            Self::Plan(arguments) => plan::run(arguments),
            Self::Build(arguments) => build::run(arguments),
            Self::Inspect(arguments) => inspect::run(arguments),
            Self::Run(arguments) => run::run(arguments),
            Self::Verify(arguments) => verify::run(arguments),
            Self::Emit(arguments) => emit::run(arguments),
            Self::Pack(arguments) => pack::run(arguments),
            Self::Doctor(arguments) => doctor::run(arguments),
            Self::Bench(benchmark) => benchmark.run(),
            Self::Tune(arguments) => tune::run(arguments),
            Self::Precompile(arguments) => precompile::run(arguments),
            Self::Completions(arguments) => completions::run(arguments),
        }
    }
}
