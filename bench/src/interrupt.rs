//! Turns Ctrl-C into an error, so that topics, processes and files are removed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Call before any thread starts. A second signal ends the process at once.
pub fn catch_interrupts() -> Result<()> {
    let signals = penstock_host::stop_signals();
    signals.thread_block().context("cannot block signals")?;
    let watch = move || {
        while let Ok(signal) = signals.wait() {
            // A terminal that closes may send two hangups.
            if IS_INTERRUPTED.swap(true, Ordering::Relaxed) && signal != Signal::SIGHUP {
                std::process::exit(128 + signal as i32);
            }
        }
    };
    std::thread::Builder::new().spawn(watch).map(drop).context("cannot start a thread")
}

/// Fails once a signal has come.
pub fn check() -> Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
