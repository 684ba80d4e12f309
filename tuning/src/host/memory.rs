//! Checks the kernel's memory settings: NUMA, huge pages, swap and dirty pages.

use anyhow::Result;
use penstock_client::units::show_size;
use penstock_host::{Root, cpu_list, memory};

use super::{Check, Host};
use crate::report::Severity::{Advice, Warning};
use crate::report::{Change, CheckResults};

const ZONE_RECLAIM: &str = "/proc/sys/vm/zone_reclaim_mode";
const BALANCING: &str = "/proc/sys/kernel/numa_balancing";
const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
const SWAPPINESS: &str = "/proc/sys/vm/swappiness";
const MOST_SWAPPINESS: u64 = 10;
const MOST_BACKGROUND_PERCENT: u64 = 5;
const LEAST_DIRTY_PERCENT: u64 = 20;

pub const NUMA: Check = Check {
    id: "numa",
    why: "Zone reclaim evicts one node's page cache while another has memory free. Balancing \
          makes shards fault on their own memory, though they are pinned and never move.",
    tunes: &[ZONE_RECLAIM, BALANCING],
    run: numa,
};

fn numa(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    // NUMA nodes are listed in the same format as CPUs.
    let nodes = cpu_list::read(root, "/sys/devices/system/node/online")?.len();
    if nodes == 1 {
        results.pass("one node");
        return Ok(());
    }
    for (path, name, severity) in
        [(ZONE_RECLAIM, "zone reclaim", Warning), (BALANCING, "balancing", Advice)]
    {
        results.part(|results| {
            let found = |state| format!("{name} is {state} across {nodes} nodes");
            match root.number::<u64>(path)? {
                0 => results.pass(found("off")),
                mode => results.tune(severity, found("on"), [Change::new(path, mode, 0)]),
            }
            Ok(())
        });
    }
    Ok(())
}

pub const HUGE_PAGES: Check = Check {
    id: "huge-pages",
    why: "A node asks for no huge pages. Those that it is given, or that lie reserved, take \
          memory from the page cache, and making one can stall a shard.",
    tunes: &[TRANSPARENT],
    run: huge_pages,
};

fn huge_pages(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    // A kernel that cannot reserve huge pages leaves them out of `/proc/meminfo`.
    if let Ok(info) = memory::info(root)
        && let (Some(total), Some(free), Some(size)) =
            (info.hugepages_total, info.hugepages_free, info.hugepagesize)
    {
        let idle = free.saturating_mul(size);
        if idle > info.mem_total / 20 {
            let used = total.saturating_sub(free);
            let found = format!("{} of reserved huge pages are unused", show_size(idle));
            results.find(Advice, found, [format!("sudo sysctl -w vm.nr_hugepages={used}")]);
        }
    }
    let mode = root.value(TRANSPARENT)?;
    let found = format!("transparent huge pages are set to {mode}");
    let change = (mode == "always").then(|| Change::new(TRANSPARENT, mode, "madvise"));
    results.tune_or_pass(Advice, found, change);
    Ok(())
}

pub const SWAP: Check = Check {
    id: "swap",
    why: "The kernel may swap out the node's memory to keep more page cache. A shard that \
          touches a swapped page stops, with all its partitions.",
    tunes: &[SWAPPINESS],
    run: swap,
};

fn swap(host: &Host, results: &mut CheckResults) -> Result<()> {
    let bytes = memory::info(&host.root)?.swap_total;
    if bytes == 0 {
        results.pass("no swap");
        return Ok(());
    }
    let swappiness: u64 = host.root.number(SWAPPINESS)?;
    let found = format!("vm.swappiness is {swappiness}, with {} of swap", show_size(bytes));
    let change = (swappiness > MOST_SWAPPINESS).then(|| Change::new(SWAPPINESS, swappiness, 1));
    results.tune_or_pass(Warning, found, change);
    Ok(())
}

pub const DIRTY_PAGES: Check = Check {
    id: "dirty-pages",
    why: "Writeback that starts late comes in long bursts, which delay syncs and cold reads. A \
          low limit makes appends wait for the disk during a burst.",
    tunes: &[
        "/proc/sys/vm/dirty_background_ratio",
        "/proc/sys/vm/dirty_background_bytes",
        "/proc/sys/vm/dirty_ratio",
        "/proc/sys/vm/dirty_bytes",
    ],
    run: dirty_pages,
};

/// A threshold is set as a ratio or in bytes, and writing either zeroes the other. Only the one in
/// force is changed, so that writing its old value back undoes the change.
struct Threshold {
    path: String,
    value: u64,
    /// The value that means 1% of memory, in the file's unit.
    percent: u64,
    shown: String,
}

impl Threshold {
    fn read(root: &Root, name: &str) -> Result<Self> {
        let [bytes, ratio] = ["bytes", "ratio"].map(|unit| format!("/proc/sys/vm/{name}_{unit}"));
        Ok(match root.number(&bytes)? {
            0 => {
                let value = root.number(&ratio)?;
                Self { path: ratio, value, percent: 1, shown: format!("{value}% of memory") }
            }
            value => {
                let percent = memory::info(root)?.mem_total / 100;
                Self { path: bytes, value, percent, shown: show_size(value) }
            }
        })
    }

    fn change(&self, percent: u64) -> Change {
        Change::new(&self.path, self.value, percent * self.percent)
    }
}

fn dirty_pages(host: &Host, results: &mut CheckResults) -> Result<()> {
    let start = Threshold::read(&host.root, "dirty_background")?;
    let limit = Threshold::read(&host.root, "dirty")?;
    let is_late = start.value > MOST_BACKGROUND_PERCENT * start.percent;
    let is_tight = limit.value < LEAST_DIRTY_PERCENT * limit.percent;
    let found = format!("writeback starts at {}, and the limit is {}", start.shown, limit.shown);
    if is_late || is_tight {
        let earlier = is_late.then(|| start.change(MOST_BACKGROUND_PERCENT));
        let higher = is_tight.then(|| limit.change(LEAST_DIRTY_PERCENT));
        results.tune(Advice, found, earlier.into_iter().chain(higher));
    } else {
        results.pass(found);
    }
    Ok(())
}
