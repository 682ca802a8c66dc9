//! `ftgen completions`

use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut crate::Cli::command(), "ftgen", &mut script);
    print!("{}", String::from_utf8(script)?);
    Ok(())
}
