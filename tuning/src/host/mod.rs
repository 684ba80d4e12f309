//! The doctor's checks of a host. Each is declared once, for `doctor` to report and `tune` to act
//! on.

mod block;
mod cgroup;
mod cpu;
mod filesystem;
mod kernel;
mod limits;
mod memory;
mod nic;
mod sockets;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use penstock_config::NodeConfig;
use penstock_host::{Root, mounts};

use crate::report::{CheckResults, Report};

struct Check {
    /// The check's id. Scripts depend on it, so it never changes.
    id: &'static str,
    why: &'static str,
    /// The files that `tune` may write for this check. A `*` matches one path component.
    tunes: &'static [&'static str],
    run: fn(&Host, &mut CheckResults) -> Result<()>,
}

const CHECKS: &[Check] = &[
    kernel::VERSION,
    kernel::IO_URING,
    limits::OPEN_FILES,
    limits::LOCKED_MEMORY,
    cpu::GOVERNOR,
    cgroup::CPU_QUOTA,
    cgroup::MEMORY_LIMIT,
    memory::NUMA,
    memory::HUGE_PAGES,
    memory::SWAP,
    memory::DIRTY_PAGES,
    filesystem::KIND,
    filesystem::MOUNT_OPTIONS,
    block::SCHEDULER,
    block::READ_AHEAD,
    nic::QUEUES,
    nic::IRQ_AFFINITY,
    sockets::BUFFERS,
    sockets::BACKLOG,
    kernel::CLOCK_SOURCE,
];

/// A machine, and the node that is to run on it.
pub struct Host {
    pub root: Root,
    config: NodeConfig,
    /// The data directories, with symbolic links resolved. Empty if none was given.
    data_dirs: Vec<PathBuf>,
}

impl Host {
    /// Prepares to examine `data_dirs`, which must exist. If none is given, the directories in the
    /// node's properties file are used, or their nearest existing ancestors.
    pub fn new(root: Root, config: NodeConfig, data_dirs: &[PathBuf]) -> Result<Self> {
        let resolve = |dir: &Path| {
            root.resolve(dir.join(".")).with_context(|| format!("cannot examine {}", dir.display()))
        };
        let mut dirs = data_dirs.iter().map(|dir| resolve(dir)).collect::<Result<Vec<_>>>()?;
        if dirs.is_empty() && config.has_file {
            for dir in config.log_dirs.iter().chain([&config.metadata_log_dir]) {
                let nearest = dir.ancestors().find(|dir| root.exists(dir));
                dirs.push(resolve(nearest.unwrap_or(Path::new(".")))?);
            }
        }
        Ok(Self { root, config, data_dirs: dirs })
    }

    pub fn examine(&self) -> Report {
        let mut report = Report::default();
        for check in CHECKS {
            report.check(check.id, check.why, |results| (check.run)(self, results));
        }
        report
    }

    /// The mounts that hold data, each once.
    fn data_mounts(&self) -> Result<Vec<mounts::Mount>> {
        ensure!(
            !self.data_dirs.is_empty(),
            "no properties file or --data-dir says where data goes"
        );
        let (all, mut found) = (mounts::read(&self.root)?, Vec::new());
        for dir in &self.data_dirs {
            let mount = mounts::holding(&all, dir);
            let mount = mount.with_context(|| format!("no mount holds {}", dir.display()))?;
            if !found.contains(mount) {
                found.push(mount.clone());
            }
        }
        Ok(found)
    }
}

/// The id of the check that may write this file, if any may.
pub(crate) fn check_that_tunes(path: &str) -> Option<&'static str> {
    let fits = |pattern: &&str| {
        let mut names = path.split('/');
        let fits = |wanted| match names.next() {
            None => false,
            Some(name) if wanted == "*" => !matches!(name, "" | "." | ".."),
            Some(name) => name == wanted,
        };
        pattern.split('/').all(fits) && names.next().is_none()
    };
    CHECKS.iter().find(|check| check.tunes.iter().any(fits)).map(|check| check.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_declared_files_may_be_written() {
        for (path, id) in [
            ("/proc/sys/vm/swappiness", Some("swap")),
            ("/sys/block/sda/queue/scheduler", Some("io-scheduler")),
            ("/sys/block/../queue/scheduler", None),
            ("/sys/block/a/b/queue/scheduler", None),
            ("/proc/sys/vm/swappiness/more", None),
            ("/proc/sys/vm", None),
            ("proc/sys/vm/swappiness", None),
        ] {
            assert_eq!(check_that_tunes(path), id, "{path}");
        }
    }
}
