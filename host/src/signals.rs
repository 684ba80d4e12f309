//! The signals that ask a process to stop.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// SIGTERM, SIGINT and SIGHUP. SIGHUP is left out if it is ignored, as under `nohup`, because a
/// thread that blocks a signal and waits for it receives even an ignored one.
pub fn stop_signals() -> SigSet {
    let hangup = Some(Signal::SIGHUP).filter(|signal| !is_ignored(*signal));
    [Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup).collect()
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes to `action`, which is valid as all zeroes.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks the stop signals, and has a new thread pass each one to `handle`.
pub(crate) fn on_stop_signal(handle: impl Fn(Signal) + Send + 'static) -> Result<()> {
    let signals = stop_signals();
    signals.thread_block().context("cannot block signals")?;
    spawn_thread(move || {
        while let Ok(signal) = signals.wait() {
            handle(signal);
        }
    })
}

pub(crate) fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}

/// Makes a stop signal fail [`check_interrupt`], so that the program can clean up on its way out.
/// A second signal ends the process at once. Call this before any thread starts.
pub fn catch_interrupts() -> Result<()> {
    on_stop_signal(|signal| {
        // A terminal that closes may send two hangups.
        if IS_INTERRUPTED.swap(true, Ordering::Relaxed) && signal != Signal::SIGHUP {
            std::process::exit(128 + signal as i32);
        }
    })
}

/// Fails once a stop signal has arrived.
pub fn check_interrupt() -> Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
