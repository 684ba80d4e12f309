//! A thread's own io_uring ring, and why the kernel may refuse one.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue, types};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 2048;
/// Glommio refuses to start with a lower limit on locked memory.
const MEMLOCK_BYTES: u64 = 512 << 10;

#[derive(Debug, thiserror::Error)]
pub enum RingRefused {
    #[error(
        "io_uring is switched off on this host (kernel.io_uring_disabled={0}). Run `sysctl -w \
         kernel.io_uring_disabled=0`, or set it to 1 and put this user in kernel.io_uring_group"
    )]
    Disabled(String),
    #[error(
        "io_uring is refused ({0}), most likely by a seccomp filter such as Docker's default one. \
         Allow io_uring_setup, io_uring_enter and io_uring_register in the profile, as Penstock's \
         packaging/docker/seccomp.json does"
    )]
    Filtered(io::Error),
    #[error(
        "io_uring needs more locked memory than this process's memlock limit of {0} KiB. Raise it \
         with `ulimit -l 65536`, systemd's `LimitMEMLOCK=64M` or Docker's `--ulimit memlock=-1`"
    )]
    Memlock(u64),
    #[error("this kernel's io_uring is missing or too old ({0}). Use Linux 5.13 or later")]
    Unsupported(io::Error),
    #[error("no ring could be made ({0})")]
    Exhausted(io::Error),
}

fn memlock_limit() -> u64 {
    getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |limits| limits.0)
}

impl From<io::Error> for RingRefused {
    fn from(cause: io::Error) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let disabled = read("/proc/sys/kernel/io_uring_disabled");
        let is_filtered = read("/proc/self/status").lines().any(|line| line == "Seccomp:\t2");
        Self::explain(cause, disabled.trim(), is_filtered)
    }
}

impl RingRefused {
    fn explain(cause: io::Error, disabled: &str, is_filtered: bool) -> Self {
        match cause.raw_os_error() {
            Some(libc::EPERM) if matches!(disabled, "1" | "2") => Self::Disabled(disabled.into()),
            Some(libc::EPERM | libc::EACCES) => Self::Filtered(cause),
            Some(libc::ENOSYS) if is_filtered => Self::Filtered(cause),
            Some(libc::ENOMEM) => Self::Memlock(memlock_limit() >> 10),
            Some(libc::EMFILE | libc::ENFILE) => Self::Exhausted(cause),
            _ => Self::Unsupported(cause),
        }
    }
}

/// Raises the locked-memory limit as far as is allowed, and finds out whether rings will work.
pub fn check_io_uring() -> Result<(), RingRefused> {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) {
        // The check below reports a limit that is still too low.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard);
    }
    if memlock_limit() < MEMLOCK_BYTES {
        return Err(RingRefused::Memlock(memlock_limit() >> 10));
    }
    let ring = IoUring::new(2)?;
    ring.submitter().register_probe(&mut io_uring::Probe::new())?;
    ring.submit()?;
    // Resource tags came in the same release as multishot polls, which have no flag of their own.
    if !ring.params().is_feature_resource_tagging() {
        return Err(RingRefused::Unsupported(io::Error::other("it has no multishot poll")));
    }
    Ok(())
}

pub struct Ring {
    ring: IoUring,
    /// Entries that found the submission queue full and the kernel too busy to empty it.
    backlog: Vec<squeue::Entry>,
}

impl Ring {
    /// Kernel workers that write for the ring are kept to `cpu`.
    pub(crate) fn new(cpu: Option<usize>) -> Result<Self, RingRefused> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(COMPLETIONS);
        // Completions wait for the next turn instead of interrupting this one, from Linux 5.19. From
        // 6.1 they also stay out of the turn's other system calls.
        let mut cooperative = builder.clone();
        cooperative.setup_coop_taskrun().setup_taskrun_flag();
        let ring =
            (cooperative.clone().setup_single_issuer().setup_defer_taskrun().build(SUBMISSIONS))
                .or_else(|_| cooperative.build(SUBMISSIONS))
                .or_else(|_| builder.build(SUBMISSIONS))?;
        if let Some(cpu) = cpu {
            // SAFETY: a CPU set is plain bits, and `CPU_SET` checks `cpu` against its size.
            let cpus = unsafe {
                let mut cpus: libc::cpu_set_t = std::mem::zeroed();
                libc::CPU_SET(cpu, &mut cpus);
                cpus
            };
            // Before Linux 5.14 the kernel's workers cannot be pinned, which costs only locality.
            let _ = ring.submitter().register_iowq_aff(&cpus);
        }
        Ok(Self { ring, backlog: Vec::new() })
    }

    /// The ring's descriptor, unless the ring defers its completions and so does not show them to a
    /// poll.
    pub(crate) fn pollable(&self) -> Option<RawFd> {
        (!self.ring.params().is_setup_single_issuer()).then(|| self.ring.as_raw_fd())
    }

    /// # Safety
    /// Whatever `entry` points to must stay valid until its completion is reaped.
    pub(crate) unsafe fn push(&mut self, entry: squeue::Entry) {
        if self.ring.submission().is_full() {
            self.submit();
        }
        // SAFETY: the caller's promise is the one that `push` asks for.
        if !self.backlog.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.backlog.push(entry);
        }
    }

    pub(crate) fn submit(&mut self) {
        tolerate(self.ring.submit());
    }

    /// Reports each time `descriptor` becomes ready for `events`, until [`unwatch`](Self::unwatch).
    pub(crate) fn watch(&mut self, descriptor: RawFd, events: i16, tag: u64) {
        let poll = opcode::PollAdd::new(types::Fd(descriptor), events as u32).multi(true);
        // SAFETY: a poll points to no memory.
        unsafe { self.push(poll.build().user_data(tag)) };
    }

    pub(crate) fn unwatch(&mut self, tag: u64, own_tag: u64) {
        // SAFETY: a cancellation points to no memory.
        unsafe { self.push(opcode::AsyncCancel::new(tag).build().user_data(own_tag)) };
    }

    /// Submits all that was pushed, waits up to `timeout` for a completion, and reaps them all.
    pub(crate) fn turn(&mut self, timeout: Duration) -> cqueue::CompletionQueue<'_> {
        for entry in std::mem::take(&mut self.backlog) {
            // SAFETY: whoever first pushed the entry made the promise.
            unsafe { self.push(entry) };
        }
        let may_wait = !timeout.is_zero() && self.backlog.is_empty();
        let queue = self.ring.submission();
        let needs_kernel = may_wait || !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if needs_kernel {
            let timeout = types::Timespec::from(timeout);
            let args = types::SubmitArgs::new().timespec(&timeout);
            // A watch is always in flight, so Linux would count an idle core's time as iowait.
            let mut flags = EnterFlags::empty();
            flags.set(EnterFlags::NO_IOWAIT, self.ring.params().is_feature_no_iowait());
            let submitter = self.ring.submitter();
            tolerate(submitter.submit_with_args_and_flags(may_wait.into(), &args, flags));
        }
        self.ring.completion()
    }
}

/// A wait that timed out, was interrupted or found the kernel busy is simply taken up next turn.
fn tolerate(entered: io::Result<usize>) {
    if let Err(error) = entered {
        let passing = [libc::ETIME, libc::EINTR, libc::EBUSY, libc::EAGAIN];
        assert!(passing.map(Some).contains(&error.raw_os_error()), "io_uring_enter: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_own_fix() {
        let check = |errno, disabled, is_filtered, fix| {
            let cause = io::Error::from_raw_os_error(errno);
            let message = RingRefused::explain(cause, disabled, is_filtered).to_string();
            assert!(message.contains(fix), "{message}");
        };
        check(libc::EPERM, "2", false, "sysctl -w kernel.io_uring_disabled=0");
        check(libc::EPERM, "0", true, "seccomp");
        check(libc::ENOSYS, "", true, "seccomp");
        check(libc::ENOSYS, "", false, "Linux 5.13");
        check(libc::ENOMEM, "0", false, "ulimit -l");
    }
}
