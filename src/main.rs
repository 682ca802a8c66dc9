//! The `ftgen` command.

// These replace the standard macros, which panic when the disk is full.
macro_rules! print {
    ($($text:tt)*) => { $crate::commands::output::write(format_args!($($text)*)) };
}
macro_rules! println {
    ($($text:tt)*) => { print!("{}\n", format_args!($($text)*)) };
}
macro_rules! eprintln {
    ($($text:tt)*) => {{
        let _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($text)*) + "\n").as_bytes());
    }};
}

mod commands;

use std::process::ExitCode;

use clap::Parser;

/// Generates, compiles and runs kernels for the expert layers of Mixture-of-Experts models.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    /// Log what is chosen and why
    #[arg(short, long, global = true)]
    verbose: bool,
}

fn main() -> ExitCode {
    ftgen_core::os::process::die_of_closed_pipes();
    let cli = Cli::parse();
    let level = if cli.verbose { tracing::Level::DEBUG } else { tracing::Level::INFO };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .without_time()
        .with_target(false)
        .init();
    match cli.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", commands::output::with_flags(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
