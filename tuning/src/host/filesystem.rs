//! Checks the type and the mount options of the filesystems that hold data.

use anyhow::Result;
use penstock_host::mounts::Mount;

use super::{Check, Host};
use crate::quoted;
use crate::report::CheckResults;
use crate::report::Severity::{self, Advice, Critical, Warning};

const MOVE: &str = "penstock start ... --override log.dirs=DIR  # on a local XFS or ext4 disk, after copying the data there";

pub const KIND: Check = Check {
    id: "filesystem",
    why: "Appends, syncs and sendfile are cheap and lasting on a local disk with XFS or ext4.",
    tunes: &[],
    run: kind,
};

fn kind(host: &Host, results: &mut CheckResults) -> Result<()> {
    for mount in host.data_mounts()? {
        let found = format!("{} is {}", mount.point, mount.kind);
        let mut find = |severity, flaw| results.find(severity, format!("{found}, {flaw}"), [MOVE]);
        match mount.kind.split('.').next().unwrap_or_default() {
            "xfs" | "ext4" => results.pass(found),
            "tmpfs" | "ramfs" => find(Warning, "which a reboot empties"),
            "overlay" => find(Warning, "whose files go with their container"),
            "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "9p" | "virtiofs" | "fuse" | "fuseblk" => {
                find(Warning, "where I/O waits for a server");
            }
            "btrfs" => find(Advice, "whose copy on write fragments logs and slows syncs"),
            "zfs" => find(Advice, "which keeps a cache of its own in place of the page cache"),
            _ => results.unchecked(format!("{found}, of which nothing is known")),
        }
    }
    Ok(())
}

/// A remount lasts only until the next mount and can fail half-way, so `tune` does not change mount
/// options.
pub const MOUNT_OPTIONS: Check = Check {
    id: "mount-options",
    why: "Mount options decide what each append, fetch and deletion costs, and whether a sync \
          survives a power cut.",
    tunes: &[],
    run: mount_options,
};

/// Each harmful option, with its severity, its effect, and the option to use instead.
const HARMFUL: [(&str, Severity, &str, &str); 6] = [
    ("ro", Critical, "nothing can be written", "rw"),
    ("sync", Warning, "every append waits for the disk", "async"),
    ("nobarrier", Warning, "a sync does not flush the disk's cache", "barrier"),
    ("barrier=0", Warning, "a sync does not flush the disk's cache", "barrier"),
    ("data=journal", Warning, "every record is written twice", "data=ordered"),
    ("discard", Advice, "deleting a segment can hold up other I/O", "nodiscard"),
];

fn mount_options(host: &Host, results: &mut CheckResults) -> Result<()> {
    for mount in host.data_mounts()? {
        let point = &mount.point;
        let harmful: Vec<_> = HARMFUL.iter().filter(|(option, ..)| mount.has(option)).collect();
        for (option, severity, effect, better) in &harmful {
            let found = format!("{point} is mounted with {option}, so {effect}");
            results.find(*severity, found, [remount(&mount, better)]);
        }
        if !mount.has("noatime") {
            // Even relatime updates a file that has been written since it was last read.
            let found =
                format!("{point} lacks noatime, so a fetch after an append dirties an inode");
            results.find(Advice, found, [remount(&mount, "noatime")]);
        } else if harmful.is_empty() {
            results.pass(format!("{point} has noatime and no harmful option"));
        }
    }
    Ok(())
}

fn remount(mount: &Mount, option: &str) -> String {
    let point = quoted(&mount.point);
    // A remount cannot change ext4's data mode, or turn off discard on XFS.
    if option.starts_with("data=") || (option == "nodiscard" && mount.kind == "xfs") {
        format!("sudoedit /etc/fstab  # set {option} for {point}, and mount it afresh")
    } else {
        format!("sudo mount -o remount,{option} {point}  # and in /etc/fstab")
    }
}
