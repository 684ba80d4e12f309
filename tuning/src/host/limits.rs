//! Checks this process's resource limits. A node raises each soft limit to the hard limit, so only
//! the hard limit matters.

use anyhow::{Context, Result};
use penstock_client::units::show_size;
use penstock_config::IoBackend;

use super::{Check, Host};
use crate::report::CheckResults;
use crate::report::Severity::Warning;

const ENOUGH_FILES: u64 = 100_000;
const LEAST_LOCKED_BYTES: u64 = 512 << 10;
pub const RAISE_LOCKED_MEMORY: &str =
    "sudo prlimit --pid $$ --memlock=67108864  # for a service, LimitMEMLOCK=64M";

/// Reads a hard limit. Returns `None` if it is unlimited.
fn hard_limit(host: &Host, name: &str) -> Result<Option<u64>> {
    let limits = host.root.read("/proc/self/limits")?;
    let hard = limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1));
    let hard = hard.and_then(|hard| match hard {
        "unlimited" => Some(None),
        number => number.parse().ok().map(Some),
    });
    hard.with_context(|| format!("/proc/self/limits does not give `{name}`"))
}

pub const OPEN_FILES: Check = Check {
    id: "open-files",
    why: "Connections and segments each get a share of the descriptors. Past it, new connections \
          wait, and segments are closed and opened again.",
    tunes: &[],
    run: open_files,
};

fn open_files(host: &Host, results: &mut CheckResults) -> Result<()> {
    match hard_limit(host, "Max open files")? {
        None => results.pass("no limit"),
        Some(limit @ ENOUGH_FILES..) => results.pass(format!("the hard limit is {limit}")),
        Some(limit) => results.find(
            Warning,
            format!("the hard limit on open files is {limit}, under {ENOUGH_FILES}"),
            ["sudo prlimit --pid $$ --nofile=1048576  # for a service, LimitNOFILE=1048576"],
        ),
    }
    Ok(())
}

pub const LOCKED_MEMORY: Check = Check {
    id: "locked-memory",
    why: "Rings count as locked memory, and a node gets none with less than 512 KiB of it.",
    tunes: &[],
    run: locked_memory,
};

fn locked_memory(host: &Host, results: &mut CheckResults) -> Result<()> {
    match hard_limit(host, "Max locked memory")? {
        None => results.pass("no limit"),
        Some(limit @ LEAST_LOCKED_BYTES..) => {
            results.pass(format!("the hard limit is {}", show_size(limit)));
        }
        Some(_) if host.config.io_backend == IoBackend::Epoll => results.pass("epoll needs none"),
        Some(limit) => results.find(
            super::kernel::without_ring(host),
            format!("the hard limit on locked memory is {}", show_size(limit)),
            [RAISE_LOCKED_MEMORY],
        ),
    }
    Ok(())
}
