//! The CPU time, memory and file descriptors of processes on this host.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::WithCurrentSystemInfo;
use procfs::process::Process;

/// What a process has used. A field is `None` if the kernel does not give it.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessStats {
    pub started_unix_seconds: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub resident_bytes: Option<u64>,
    pub descriptors: Option<u64>,
    pub max_descriptors: Option<u64>,
}

impl ProcessStats {
    pub fn of_this_process() -> Self {
        let Ok(process) = Process::myself() else { return Self::default() };
        let stat = process.stat().ok();
        let started = stat.as_ref().zip(procfs::boot_time_secs().ok());
        let limits = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
        Self {
            started_unix_seconds: started
                .map(|(stat, boot)| boot + stat.starttime / procfs::ticks_per_second()),
            cpu_seconds: cpu_time(process.pid).map(|time| time.as_secs_f64()),
            resident_bytes: stat.map(|stat| stat.rss_bytes().get()),
            descriptors: process.fd_count().ok().map(|count| count as u64),
            max_descriptors: limits.ok().map(|(soft, _)| soft),
        }
    }
}

/// The user and system time of all a process's threads. `/proc` would round it to clock ticks.
fn cpu_time(pid: i32) -> Option<Duration> {
    ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).and_then(ClockId::now).ok().map(Duration::from)
}

/// The bytes that a process has had read from devices, if the kernel counts them.
pub fn device_read_bytes(pid: i32) -> Option<u64> {
    Some(Process::new(pid).ok()?.io().ok()?.read_bytes)
}

/// Tracks the total CPU time and the peak memory of several processes.
pub struct Usage {
    /// Each process id with its latest CPU time, which is kept after the process exits.
    processes: Vec<(i32, Duration)>,
    pub peak_memory_bytes: u64,
    pub any_has_exited: bool,
}

impl Usage {
    pub fn of(pids: &[i32]) -> Self {
        let processes = pids.iter().map(|pid| (*pid, Duration::ZERO)).collect();
        Self { processes, peak_memory_bytes: 0, any_has_exited: false }
    }

    pub fn cpu_seconds(&mut self) -> f64 {
        for (pid, used) in &mut self.processes {
            *used = cpu_time(*pid).unwrap_or_default().max(*used);
        }
        self.processes.iter().map(|(_, used)| used.as_secs_f64()).sum()
    }

    /// Updates the peak from the processes' resident memory, which excludes the page cache.
    pub fn sample_memory(&mut self) {
        let resident =
            |(pid, _): &(i32, _)| Some(Process::new(*pid).ok()?.status().ok()?.vmrss? << 10);
        let sizes: Vec<_> = self.processes.iter().filter_map(resident).collect();
        self.any_has_exited |= sizes.len() < self.processes.len();
        self.peak_memory_bytes = self.peak_memory_bytes.max(sizes.iter().sum());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_process_has_started_recently_and_uses_memory_and_descriptors() {
        let stats = ProcessStats::of_this_process();
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(now.abs_diff(stats.started_unix_seconds.unwrap()) < 600, "{stats:?}");
        assert!(stats.cpu_seconds > Some(0.0) && stats.resident_bytes > Some(0), "{stats:?}");
        assert!(stats.descriptors > Some(0) && stats.descriptors < stats.max_descriptors);
    }
}
