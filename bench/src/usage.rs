//! The CPU time and memory of processes on this host.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;

use crate::host::bytes_field;

pub struct Usage {
    /// Each with the CPU time last read, which stands once the process has gone.
    processes: Vec<(i32, Duration)>,
    pub peak_memory_bytes: u64,
    pub has_lost_one: bool,
}

impl Usage {
    pub fn of(pids: &[i32]) -> Self {
        Self {
            processes: pids.iter().map(|pid| (*pid, Duration::ZERO)).collect(),
            peak_memory_bytes: 0,
            has_lost_one: false,
        }
    }

    /// Of all their threads, in user space and in the kernel.
    pub fn cpu_seconds(&mut self) -> f64 {
        for (pid, used) in &mut self.processes {
            let now = ClockId::pid_cpu_clock_id(Pid::from_raw(*pid)).and_then(ClockId::now);
            *used = now.map_or(*used, |now| Duration::from(now).max(*used));
        }
        self.processes.iter().map(|(_, used)| used.as_secs_f64()).sum()
    }

    /// Resident memory, which leaves out the page cache.
    pub(crate) fn sample_memory(&mut self) {
        let resident = |(pid, _): &(i32, _)| bytes_field(&format!("/proc/{pid}/status"), "VmRSS");
        let sizes: Vec<_> = self.processes.iter().filter_map(resident).collect();
        self.has_lost_one |= sizes.len() < self.processes.len();
        self.peak_memory_bytes = self.peak_memory_bytes.max(sizes.iter().sum());
    }
}
