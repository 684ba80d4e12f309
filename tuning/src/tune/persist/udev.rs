//! The settings of disks and network cards, as rules of udev(7). The kernel's names for devices
//! follow the order of discovery, so a rule matches a lasting attribute if the device has one.

use anyhow::{Result, ensure};
use penstock_host::Root;

use super::file::Format;
use super::is_plain;

/// The attributes that identify a block device, best first: of the device mapper, software RAID,
/// NVMe, SCSI and SATA, virtio, and MMC.
const DISK_IDS: [&str; 6] =
    ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial"];
/// The `addr_assign_type` of a card that has its permanent address.
const PERMANENT_ADDRESS: &str = "0";

pub const FORMAT: Format = Format {
    path: "udev/rules.d/99-penstock.rules",
    preamble: "# Disks and network cards. Each comment has the device's name at the time of writing.",
    setting_of: |line| line.rsplit_once("}=\"").map(|(setting, _)| setting),
};

pub fn rule(matches: &str, attribute: &str, value: &str) -> Result<String> {
    ensure!(is_plain(attribute), "udev cannot name the attribute {attribute:?}");
    Ok(format!("{matches}, ATTR{{{attribute}}}=\"{value}\""))
}

/// The keys that match a disk. A mapped device or an array gets its id with a `change` event.
pub fn match_disk(root: &Root, disk: &str, warnings: &mut Vec<String>) -> String {
    let id = DISK_IDS.iter().find_map(|name| {
        let id =
            root.read(&format!("/sys/block/{disk}/{name}")).ok().filter(|id| !id.is_empty())?;
        Some(format!("ATTR{{{name}}}==\"{}\"", pattern(&id)))
    });
    let id = id.unwrap_or_else(|| by_name(disk, "WWID or serial number", warnings));
    format!(r#"ACTION=="add|change", SUBSYSTEM=="block", ENV{{DEVTYPE}}=="disk", {id}"#)
}

/// The keys that match a network card. A renamed card gets a `move` event. `DRIVERS` leaves out the
/// VLANs, bonds and bridges that share the card's address.
pub fn match_card(root: &Root, card: &str, warnings: &mut Vec<String>) -> String {
    let read = |name| root.read(&format!("/sys/class/net/{card}/{name}")).ok();
    let is_permanent = read("addr_assign_type").as_deref() == Some(PERMANENT_ADDRESS);
    // A bond gives its cards one address, but each still appears with its own.
    let address = read("bonding_slave/perm_hwaddr").or(read("address").filter(|_| is_permanent));
    let id = match address.filter(|address| !address.is_empty()) {
        Some(address) => format!("ATTR{{address}}==\"{}\"", pattern(&address)),
        None => by_name(card, "permanent MAC address", warnings),
    };
    format!(r#"ACTION=="add|move", SUBSYSTEM=="net", DRIVERS=="?*", {id}"#)
}

fn by_name(name: &str, lacking: &str, warnings: &mut Vec<String>) -> String {
    warnings.push(format!("{name} has no {lacking}, and is matched by a name that may change"));
    format!("KERNEL==\"{}\"", pattern(name))
}

/// A pattern that matches `text`. No release of udev can escape a `|`, and releases differ on
/// quotes and backslashes, so a wildcard stands for each character that udev would interpret.
fn pattern(text: &str) -> String {
    let literal = |it: char| match it {
        '"' | '\\' | '|' | '*' | '?' | '[' | ']' => '?',
        ' '..='~' => it,
        _ if it.is_ascii() => '?',
        // Whether `?` matches one byte or one character depends on udev's locale.
        _ => '*',
    };
    text.chars().map(literal).collect()
}

#[cfg(test)]
mod tests {
    use super::pattern;

    #[test]
    fn a_pattern_has_nothing_that_ends_a_string_or_starts_an_alternative() {
        assert_eq!(pattern(r"t10.ATA  Disk 1\0"), "t10.ATA  Disk 1?0");
        assert_eq!(pattern("a\", RUN+=\"b|[c]*\né"), "a?, RUN+=?b??c???*");
    }
}
