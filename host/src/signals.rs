//! The signals that ask a process to stop.

use std::mem::MaybeUninit;

use nix::sys::signal::{SigSet, Signal};

/// SIGTERM, SIGINT, and SIGHUP unless it was inherited as ignored, as under `nohup`. A thread that
/// blocks a signal and waits for it gets even an ignored one.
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
