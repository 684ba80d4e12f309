//! Sets of CPUs, in the kernel's list format and mask format.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use crate::Root;

pub type Cpus = BTreeSet<u16>;

/// Parses a list such as `0,2-3`. An empty list is an error.
fn parse(text: &str) -> Option<Cpus> {
    let mut cpus = Cpus::new();
    // Some kernels end the list with a NUL.
    for range in text.trim_end_matches('\0').trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    (!cpus.is_empty()).then_some(cpus)
}

pub fn read(root: &Root, path: &str) -> Result<Cpus> {
    parse(&root.read(path)?).with_context(|| format!("{path} does not list CPUs"))
}

pub fn online(root: &Root) -> Result<Cpus> {
    read(root, "/sys/devices/system/cpu/online")
}

/// The online CPUs that this process may run on.
pub fn allowed(root: &Root) -> Result<Cpus> {
    let status = root.read("/proc/self/status")?;
    let list = status.lines().find_map(|line| parse(line.strip_prefix("Cpus_allowed_list:")?));
    let list = list.context("/proc/self/status does not list the allowed CPUs")?;
    // The allowed list may name hot-pluggable CPUs that are not present.
    Ok(&list & &online(root)?)
}

/// A mask with the width and commas of `like`, so that it reads back as it was written.
pub fn mask(cpus: &Cpus, like: &str) -> String {
    let mut firsts = (0u32..).step_by(4);
    let digit = |place: char| {
        let Some(first) = (place != ',').then(|| firsts.next()).flatten() else { return place };
        let has = |bit: &u32| u16::try_from(first + bit).is_ok_and(|cpu| cpus.contains(&cpu));
        char::from_digit((0..4).filter(has).map(|bit| 1 << bit).sum(), 16).expect("it is 4 bits")
    };
    like.chars().rev().map(digit).collect::<String>().chars().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_becomes_a_mask_of_the_kernels_width() {
        for (list, like, wanted) in [
            ("0-1", "0", Some("3")),
            ("0,2-3,7", "0000", Some("008d")),
            ("1-35", "00,00000000", Some("0f,fffffffe")),
            ("0-1\n\0", "0", Some("3")),
            ("", "0", None),
            ("3-1", "0", None),
            ("0-99999999999", "0", None),
        ] {
            assert_eq!(parse(list).map(|cpus| mask(&cpus, like)).as_deref(), wanted, "{list}");
        }
    }
}
