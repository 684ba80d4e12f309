//! Thread priorities, which decide who runs first when a shard and another thread share a core. If
//! the kernel rejects a change, only latency suffers, so no error is reported.

const NICENESS: i32 = 5;
/// Such a thread delays a shard's wake-ups less, and still gets 6% of a core that a shard saturates.
const BULK_NICENESS: i32 = 12;
/// The arguments of `ioprio_set` that give one thread the lowest level of the best-effort class.
const IO_PRIORITY: (i32, i32) = (1, 2 << 13 | 7);
const SHARD_SLICE_NS: u64 = 300_000;

/// Lowers the calling thread's CPU and I/O priority, but not so far that the thread starves.
pub fn lower_priority() {
    lower_by(NICENESS);
}

/// Like [`lower_priority`], for a thread that stays busy for long at a time.
pub fn lower_priority_for_bulk() {
    lower_by(BULK_NICENESS);
}

fn lower_by(niceness: i32) {
    // SAFETY: a `sched_param` is valid as all zeroes and outlives the call that points to it. The
    // other calls take no pointer.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        libc::nice(niceness);
        libc::syscall(libc::SYS_ioprio_set, IO_PRIORITY.0, 0, IO_PRIORITY.1);
    }
}

/// Gives the calling thread only the CPU time that no other thread wants.
pub fn run_only_when_idle() {
    // SAFETY: a `sched_param` is valid as all zeroes, and outlives the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}

/// Asks for a short time slice. From Linux 6.12, a thread with a short slice preempts the running
/// thread as soon as it wakes. The thread's share of the core stays the same.
pub fn wake_promptly() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: the attributes are plain numbers of the size stated, and outlive both calls.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SHARD_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
