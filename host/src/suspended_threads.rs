//! Suspends some of a child process's threads with ptrace, which needs no privilege. A signal would
//! stop the whole process.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::check_interrupt;

/// The threads go on when this is dropped, which the thread that made it must do.
pub struct SuspendedThreads(BTreeSet<Pid>);

fn read(thread: Pid, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{thread}/task/{thread}/{file}")).unwrap_or_default()
}

impl SuspendedThreads {
    /// Suspends each thread of `process` whose name passes `is_wanted`, at a moment when that thread
    /// waits for work and so holds no lock.
    pub fn new(process: i32, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut suspended = Self(BTreeSet::new());
        loop {
            let entries = std::fs::read_dir(format!("/proc/{process}/task"))?.flatten();
            let threads = entries.filter_map(|it| it.file_name().to_str()?.parse().ok());
            let mut left = threads.map(Pid::from_raw).filter(|it| !suspended.0.contains(it));
            let Some(thread) = left.find(|thread| is_wanted(&read(*thread, "comm"))) else {
                return Ok(suspended);
            };
            if !suspended.try_add(thread).context("cannot suspend a thread with ptrace")? {
                check_interrupt()?;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Returns false if the thread is at work.
    fn try_add(&mut self, thread: Pid) -> Result<bool> {
        // The file has the system call's number first, and the stack pointer second to last.
        let stack = |text: &str| text.split_whitespace().nth_back(1).map(String::from);
        ptrace::seize(thread, ptrace::Options::empty())?;
        let before = read(thread, "syscall");
        ptrace::interrupt(thread)?;
        waitpid(thread, Some(WaitPidFlag::__WALL))?;
        let is_idle = before.starts_with(&format!("{} ", nix::libc::SYS_futex))
            && stack(&before) == stack(&read(thread, "syscall"));
        match is_idle {
            true => drop(self.0.insert(thread)),
            false => ptrace::detach(thread, None)?,
        }
        Ok(is_idle)
    }
}

impl Drop for SuspendedThreads {
    fn drop(&mut self) {
        self.0.iter().for_each(|thread| _ = ptrace::detach(*thread, None));
    }
}
