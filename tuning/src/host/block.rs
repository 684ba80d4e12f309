//! Checks the I/O scheduler and the read-ahead of the block devices that hold the data.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use penstock_host::Root;
use penstock_host::mounts::Mount;

use super::{Check, Host};
use crate::report::Severity::{Advice, Warning};
use crate::report::{Change, CheckResults};

/// A consumer's default `max.partition.fetch.bytes`, in KiB.
const READ_AHEAD_KIB: u64 = 1024;

/// The name of the device at a path in `/sys`, or of the disk that it is a partition of.
fn whole_device(root: &Root, link: &str) -> Option<String> {
    let mut dir = root.resolve(link).ok()?;
    if root.exists(dir.join("partition")) {
        dir.pop();
    }
    Some(dir.file_name()?.to_str()?.into())
}

fn device_of(root: &Root, mount: &Mount) -> Option<String> {
    // Btrfs gives its mounts device numbers that no block device has, so the mount's source is
    // tried too.
    whole_device(root, &format!("/sys/dev/block/{}", mount.device)).or_else(|| {
        let node = root.resolve(format!("/dev/{}", mount.source.strip_prefix("/dev/")?)).ok()?;
        whole_device(root, &format!("/sys/class/block/{}", node.file_name()?.to_str()?))
    })
}

/// The block devices that the data's filesystems are mounted from.
fn data_devices(host: &Host, results: &mut CheckResults) -> Result<BTreeSet<String>> {
    let mut devices = BTreeSet::new();
    for mount in host.data_mounts()? {
        results.part(|_| {
            let lack = || format!("no block device is seen under {} ({})", mount.point, mount.kind);
            devices.insert(device_of(&host.root, &mount).with_context(lack)?);
            Ok(())
        });
    }
    Ok(devices)
}

/// The disks at the bottom of any stacks of LVM, RAID or encryption.
fn disks_under(root: &Root, devices: BTreeSet<String>) -> BTreeSet<String> {
    let (mut open, mut seen, mut disks) =
        (Vec::from_iter(devices), BTreeSet::new(), BTreeSet::new());
    while let Some(device) = open.pop() {
        let dir = format!("/sys/block/{device}/slaves");
        let below = root.list(&dir);
        if below.is_empty() {
            disks.insert(device);
        } else if seen.insert(device) {
            let whole = |name| whole_device(root, &format!("{dir}/{name}"));
            open.extend(below.iter().filter_map(whole));
        }
    }
    disks
}

pub const SCHEDULER: Check = Check {
    id: "io-scheduler",
    why: "Sorting requests helps a spinning disk and only delays a solid-state one. Sharing a \
          disk fairly among processes holds back the one that it is there for.",
    tunes: &["/sys/block/*/queue/scheduler"],
    run: scheduler,
};

fn scheduler(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    for disk in disks_under(root, data_devices(host, results)?) {
        results.part(|results| {
            let path = format!("/sys/block/{disk}/queue/scheduler");
            let current = root.value(&path)?;
            let spins = root.number::<u8>(&format!("/sys/block/{disk}/queue/rotational"))? == 1;
            // A virtual disk claims to spin whatever is behind it.
            let is_virtual = ["vd", "xvd", "loop"].iter().any(|kind| disk.starts_with(kind));
            let (kind, suited): (_, &[_]) = match (is_virtual, spins) {
                (true, _) => ("virtual", &["none", "mq-deadline"]),
                (false, true) => ("spinning", &["mq-deadline"]),
                (false, false) => ("solid-state", &["none"]),
            };
            let found = format!("{disk}, a {kind} disk, uses {current}");
            let severity = if current == "bfq" { Warning } else { Advice };
            let best = suited[0];
            if suited.contains(&&*current) {
                results.pass(found);
            } else if root.offers(&path, best)? {
                results.tune(severity, found, [Change::new(&path, current, best)]);
            } else {
                results.unchecked(format!("{found}, and is not offered {best}"));
            }
            Ok(())
        });
    }
    Ok(())
}

pub const READ_AHEAD: Check = Check {
    id: "read-ahead",
    why: "A lagging consumer reads in order, 1 MiB of a partition at a time. With less \
          read-ahead, that takes several trips to the disk.",
    tunes: &["/sys/block/*/queue/read_ahead_kb"],
    run: read_ahead,
};

/// Only the top device of an LVM, RAID or encryption stack reads ahead.
fn read_ahead(host: &Host, results: &mut CheckResults) -> Result<()> {
    for device in data_devices(host, results)? {
        results.part(|results| {
            let path = format!("/sys/block/{device}/queue/read_ahead_kb");
            let kib: u64 = host.root.number(&path)?;
            let found = format!("{device} reads {kib} KiB ahead");
            let change = (kib < READ_AHEAD_KIB).then(|| Change::new(&path, kib, READ_AHEAD_KIB));
            results.tune_or_pass(Advice, found, change);
            Ok(())
        });
    }
    Ok(())
}
