//! `ftgen completions`

use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    clap_complete::generate(arguments.shell, &mut crate::Cli::command(), "ftgen", &mut std::io::stdout());
    Ok(())
}
