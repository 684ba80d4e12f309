//! The machine's network cards, and the CPUs that serve their interrupts.

use anyhow::{Result, ensure};

use crate::Root;
use crate::cpu_list::{self, Cpus};

/// Words in the names of a card's interrupts that carry no packets.
const NON_PACKET_WORDS: [&str; 6] = ["config", "async", "ctrl", "mgmnt", "mgmt", "misc"];

/// The interfaces that have a device behind them and are not down.
pub fn cards(root: &Root) -> Result<Vec<String>> {
    let mut names = root.list("/sys/class/net");
    names.retain(|name| {
        let state = root.read(&format!("/sys/class/net/{name}/operstate"));
        root.exists(format!("/sys/class/net/{name}/device")) && state.is_ok_and(|s| s != "down")
    });
    ensure!(!names.is_empty(), "no network card is seen to be up, as in most containers");
    Ok(names)
}

/// The interrupts of a card's queues.
pub fn interrupts(root: &Root, card: &str) -> Result<Vec<String>> {
    let device = format!("/sys/class/net/{card}/device");
    let mut owned = root.list(&format!("{device}/msi_irqs"));
    if owned.is_empty() {
        // A virtio card's interrupts belong to the PCI device above it.
        owned = root.list(&format!("{device}/../msi_irqs"));
    }
    let table = root.read("/proc/interrupts")?;
    let rows = table.lines().filter_map(|line| line.trim_start().split_once(':'));
    let of_queues = rows.filter(|(irq, rest)| {
        owned.iter().any(|own| own == irq)
            && !NON_PACKET_WORDS.iter().any(|word| rest.contains(word))
    });
    let irqs: Vec<_> = of_queues.map(|(irq, _)| irq.to_string()).collect();
    ensure!(!irqs.is_empty(), "{card} does not show its interrupts");
    Ok(irqs)
}

/// The CPUs that serve an interrupt. The hardware often uses only one of the allowed CPUs.
pub fn served_by(root: &Root, irq: &str) -> Result<Cpus> {
    let allowed = cpu_list::read(root, &format!("/proc/irq/{irq}/smp_affinity_list"))?;
    let effective = cpu_list::read(root, &format!("/proc/irq/{irq}/effective_affinity_list"));
    // After a change, the effective list stays stale until the next interrupt.
    Ok(effective.ok().filter(|cpus| cpus.is_subset(&allowed)).unwrap_or(allowed))
}
