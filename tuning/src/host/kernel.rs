//! Checks the kernel's version, io_uring and the clock source.

use anyhow::{Context, Result, bail, ensure};
use penstock_config::IoBackend;
use penstock_net::{RingRefused, check_io_uring};

use super::{Check, Host};
use crate::report::Severity::{self, Advice, Critical, Warning};
use crate::report::{Change, CheckResults};

const OLDEST: (u32, u32) = (5, 13);
const UPGRADE: &str = "sudo apt-get dist-upgrade  # or as your distribution upgrades its kernel";
const ENABLE: &str = "sudo sysctl -w kernel.io_uring_disabled=0";
const ALLOW: &str =
    "docker run --security-opt seccomp=packaging/docker/seccomp.json ...  # allows io_uring";
const CLOCK: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
const CLOCKS: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
/// The clock sources that a process can read without a system call, best first.
const FAST_CLOCKS: [&str; 5] =
    ["tsc", "arch_sys_counter", "kvm-clock", "hyperv_clocksource_tsc_page", "timebase"];
const SLOW_CLOCKS: [&str; 6] = ["hpet", "acpi_pm", "xen", "pit", "jiffies", "refined-jiffies"];

pub const VERSION: Check = Check {
    id: "kernel",
    why: "Shards wait on io_uring's multishot polls, which came with Linux 5.13. No older kernel is tested.",
    tunes: &[],
    run: version,
};

fn version(host: &Host, results: &mut CheckResults) -> Result<()> {
    let release = host.root.read("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    if version.with_context(|| format!("`{release}` is not a kernel's version"))? < OLDEST {
        results.find(
            without_ring(host).max(Warning),
            format!("Linux {release} is too old"),
            [UPGRADE],
        );
    } else {
        results.pass(format!("Linux {release}"));
    }
    Ok(())
}

/// Disabling io_uring is a security decision, so `tune` does not undo it.
pub const IO_URING: Check = Check {
    id: "io-uring",
    why: "A node that gets no ring uses epoll, which may cost more CPU. With io.backend=io_uring it does \
          not start.",
    tunes: &[],
    run: io_uring,
};

/// How much it matters that a node can have no ring.
pub(super) fn without_ring(host: &Host) -> Severity {
    if host.config.io_backend == IoBackend::IoUring { Critical } else { Advice }
}

fn io_uring(host: &Host, results: &mut CheckResults) -> Result<()> {
    if host.config.io_backend == IoBackend::Epoll {
        results.pass("io.backend is epoll, which needs no ring");
        return Ok(());
    }
    let disabled = |level: &str| format!("kernel.io_uring_disabled is {level}");
    let outcome = match host.root.is_host() {
        true => check_io_uring().map(|()| "a ring was set up".into()),
        false => match host.root.read("/proc/sys/kernel/io_uring_disabled")?.as_str() {
            "0" => Ok(disabled("0")),
            "2" => Err(RingRefused::Disabled("2".into())),
            level => bail!("{}, and no ring can be tried under --root", disabled(level)),
        },
    };
    let (cause, fix) = match outcome {
        Ok(found) => {
            results.pass(found);
            return Ok(());
        }
        Err(RingRefused::Disabled(level)) => (disabled(&level), ENABLE),
        Err(RingRefused::Filtered(cause)) => {
            (format!("a ring is refused, most likely by a seccomp filter: {cause}"), ALLOW)
        }
        Err(RingRefused::Memlock(kib)) => (
            format!("a ring does not fit in {kib} KiB of locked memory"),
            super::limits::RAISE_LOCKED_MEMORY,
        ),
        Err(RingRefused::Unsupported(cause)) => {
            (format!("io_uring is missing or too old: {cause}"), UPGRADE)
        }
        Err(other @ RingRefused::Exhausted(_)) => bail!(other),
    };
    let severity = without_ring(host);
    let effect = if severity == Critical { "a node does not start" } else { "a node uses epoll" };
    results.find(severity, format!("{effect}, since {cause}"), [fix]);
    Ok(())
}

pub const CLOCK_SOURCE: Check = Check {
    id: "clock-source",
    why: "A shard reads the clock on every turn. With this source each reading is a system call \
          or a device access.",
    tunes: &[CLOCK],
    run: clock_source,
};

fn clock_source(host: &Host, results: &mut CheckResults) -> Result<()> {
    let current = host.root.value(CLOCK)?;
    if FAST_CLOCKS.contains(&&*current) {
        results.pass(current);
        return Ok(());
    }
    ensure!(SLOW_CLOCKS.contains(&&*current), "the cost of reading {current} is not known");
    let found = format!("the clock source is {current}");
    match FAST_CLOCKS.iter().find(|clock| host.root.offers(CLOCKS, clock).unwrap_or(false)) {
        Some(fast) => results.tune(Warning, found, [Change::new(CLOCK, current, fast)]),
        None => results.find(
            Warning,
            format!("{found}, and the kernel offers no fast one"),
            ["sudo dmesg | grep -iE 'tsc|clocksource'  # says why it gave up the fast one"],
        ),
    }
    Ok(())
}
