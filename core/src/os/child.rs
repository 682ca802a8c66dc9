//! Runs a command in this process's stead: it gets our signals, and we end as it did.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// Waits for the command. The process must have no other thread, which could take the signals instead.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: the sets are plain data that the calls fill. An ignored SIGCHLD would never be delivered.
    let (awaited, before) = unsafe {
        let (mut awaited, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&mut awaited);
        for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM] {
            libc::sigaddset(&mut awaited, signal);
        }
        libc::signal(SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut before);
        (awaited, before)
    };
    // SAFETY: both calls are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            // SIGKILL cannot be passed on, so the command follows our death.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    loop {
        // SAFETY: the description is plain data, and the child is not reaped before `try_wait` below.
        unsafe {
            let mut sent: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&awaited, &mut sent);
            // The terminal signals the command too, and many servers take a second Ctrl-C as an order to abort.
            if signal > 0 && signal != SIGCHLD && sent.si_code != libc::SI_KERNEL {
                libc::kill(child.id() as i32, signal);
            }
        }
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
    }
}

/// Ends this process with the same code, or of the same signal.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // SAFETY: the set is plain data, and the default action runs none of our code.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            // A dump of ours would overwrite the command's.
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &all, std::ptr::null_mut());
        }
    }
    std::process::exit(status.code().unwrap_or(1))
}
