//! Checks the kernel's version, io_uring and the clock source.

use anyhow::{Context, Result, bail, ensure};
use penstock_net::{RingRefused, check_io_uring};

use super::{Check, Host};
use crate::report::Severity::{Critical, Warning};
use crate::report::{Change, CheckResults};

const OLDEST: (u32, u32) = (5, 13);
const UPGRADE: &str = "sudo apt-get dist-upgrade  # or as your distribution upgrades its kernel";
const ENABLE: &str = "sudo sysctl -w kernel.io_uring_disabled=0";
const CLOCK: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
const CLOCKS: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
/// The clock sources that a process can read without a system call, best first.
const FAST_CLOCKS: [&str; 5] =
    ["tsc", "arch_sys_counter", "kvm-clock", "hyperv_clocksource_tsc_page", "timebase"];
const SLOW_CLOCKS: [&str; 6] = ["hpet", "acpi_pm", "xen", "pit", "jiffies", "refined-jiffies"];

pub const VERSION: Check = Check {
    id: "kernel",
    why: "Shards wait on io_uring's multishot polls, which came with Linux 5.13.",
    tunes: &[],
    run: version,
};

fn version(host: &Host, results: &mut CheckResults) -> Result<()> {
    let release = host.root.read("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    if version.with_context(|| format!("`{release}` is not a kernel's version"))? < OLDEST {
        results.find(Critical, format!("Linux {release} is too old"), [UPGRADE]);
    } else {
        results.pass(format!("Linux {release}"));
    }
    Ok(())
}

/// Disabling io_uring is a security decision, so `tune` does not undo it.
pub const IO_URING: Check = Check {
    id: "io-uring",
    why: "Each shard does its I/O through a ring, and a node that gets none does not start.",
    tunes: &[],
    run: io_uring,
};

fn io_uring(host: &Host, results: &mut CheckResults) -> Result<()> {
    let disabled = |level: &str| format!("kernel.io_uring_disabled is {level}");
    if !host.root.is_host() {
        match host.root.read("/proc/sys/kernel/io_uring_disabled")?.as_str() {
            "0" => results.pass(disabled("0")),
            "2" => results.find(Critical, disabled("2"), [ENABLE]),
            level => bail!("{}, and no ring can be tried under --root", disabled(level)),
        }
        return Ok(());
    }
    match check_io_uring() {
        Ok(()) => results.pass("a ring was set up"),
        Err(RingRefused::Disabled(level)) => results.find(Critical, disabled(&level), [ENABLE]),
        Err(RingRefused::Filtered(cause)) => results.find(
            Critical,
            format!("a ring is refused, most likely by a seccomp filter: {cause}"),
            ["docker run --security-opt seccomp=unconfined ...  # or allow the io_uring_* calls"],
        ),
        Err(RingRefused::Memlock(kib)) => results.find(
            Critical,
            format!("a ring does not fit in {kib} KiB of locked memory"),
            [super::limits::RAISE_LOCKED_MEMORY],
        ),
        Err(RingRefused::Unsupported(cause)) => {
            results.find(Critical, format!("io_uring is missing or too old: {cause}"), [UPGRADE]);
        }
    }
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
