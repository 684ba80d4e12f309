//! Checks that the work of receiving packets is spread over the CPUs.

use anyhow::{Result, ensure};
use penstock_client::units::counted;
use penstock_host::Root;
use penstock_host::cpu_list::{self, Cpus};

use super::{Check, Host};
use crate::report::Severity::{Advice, Warning};
use crate::report::{Change, CheckResults};
use crate::text::some_of;

const MOST_CPUS_PER_QUEUE: usize = 4;
/// Words in the names of a card's interrupts that carry no packets.
const NON_PACKET_WORDS: [&str; 6] = ["config", "async", "ctrl", "mgmnt", "mgmt", "misc"];

/// The interfaces that have a device behind them and are not down.
fn cards(root: &Root) -> Result<Vec<String>> {
    let mut names = root.list("/sys/class/net");
    names.retain(|name| {
        let state = root.read(&format!("/sys/class/net/{name}/operstate"));
        root.exists(format!("/sys/class/net/{name}/device")) && state.is_ok_and(|s| s != "down")
    });
    ensure!(!names.is_empty(), "no network card is seen to be up, as in most containers");
    Ok(names)
}

pub const QUEUES: Check = Check {
    id: "nic-queues",
    why: "One CPU takes in all the packets of a queue, and can saturate while the rest idle. \
          More queues (ethtool -L) spread that work, and so does packet steering.",
    tunes: &["/sys/class/net/*/queues/*/rps_cpus"],
    run: queues,
};

fn queues(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    for card in cards(root)? {
        results.part(|results| {
            let (cpus, dir) = (cpu_list::online(root)?, format!("/sys/class/net/{card}/queues"));
            let mut queues = root.list(&dir);
            queues.retain(|queue| queue.starts_with("rx-"));
            ensure!(!queues.is_empty(), "{card} does not show its queues");
            let has = counted(queues.len(), "receive queue");
            let found = format!("{card} has {has} for {}", counted(cpus.len(), "CPU"));
            if cpus.len() <= queues.len() * MOST_CPUS_PER_QUEUE {
                results.pass(found);
                return Ok(());
            }
            let mut changes = Vec::new();
            for path in queues.iter().map(|queue| format!("{dir}/{queue}/rps_cpus")) {
                let mask = root.value(&path)?;
                if mask.chars().all(|digit| matches!(digit, '0' | ',')) {
                    changes.push(Change::new(&path, &mask, cpu_list::mask(&cpus, &mask)));
                }
            }
            if changes.is_empty() {
                results.pass(format!("{found}, with packet steering"));
            } else {
                results.tune(Advice, format!("{found}, without packet steering"), changes);
            }
            Ok(())
        });
    }
    Ok(())
}

pub const IRQ_AFFINITY: Check = Check {
    id: "irq-affinity",
    why: "The shard on a CPU that takes most of the interrupts falls behind the others, and its \
          partitions set the tail of the latency.",
    tunes: &["/proc/irq/*/smp_affinity_list"],
    run: irq_affinity,
};

/// The interrupts of a card's queues.
fn interrupts(root: &Root, card: &str) -> Result<Vec<String>> {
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
fn served_by(root: &Root, irq: &str) -> Result<Cpus> {
    let allowed = cpu_list::read(root, &format!("/proc/irq/{irq}/smp_affinity_list"))?;
    let effective = cpu_list::read(root, &format!("/proc/irq/{irq}/effective_affinity_list"));
    // After a change, the effective list stays stale until the next interrupt.
    Ok(effective.ok().filter(|cpus| cpus.is_subset(&allowed)).unwrap_or(allowed))
}

fn runs_irqbalance(root: &Root) -> bool {
    let mut ids = root.list("/proc").into_iter().filter(|name| name.parse::<u32>().is_ok());
    ids.any(|id| root.read(&format!("/proc/{id}/comm")).is_ok_and(|name| name == "irqbalance"))
}

fn irq_affinity(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    for card in cards(root)? {
        results.part(|results| {
            let (irqs, online) = (interrupts(root, &card)?, cpu_list::online(root)?);
            let near = cpu_list::read(root, &format!("/sys/class/net/{card}/device/local_cpulist"));
            let near = near.map(|near| &near & &online).ok().filter(|near| !near.is_empty());
            let (usable, mut used) = (near.unwrap_or(online), Cpus::new());
            for irq in &irqs {
                used.extend(served_by(root, irq)?);
            }
            let (has, on) = (counted(irqs.len(), "interrupt"), some_of(&used));
            let found = format!("{card} has {has}, on CPU {on}");
            if used.len() * 2 >= irqs.len().min(usable.len()) {
                results.pass(found);
            } else if runs_irqbalance(root) {
                // irqbalance would undo whatever `tune` set.
                let fix = "sudo systemctl stop irqbalance && sudo penstock tune --apply";
                results.find(Advice, format!("{found}, where irqbalance has put them"), [fix]);
            } else {
                let changes = irqs.iter().zip(usable.iter().cycle()).map(|(irq, cpu)| {
                    let path = format!("/proc/irq/{irq}/smp_affinity_list");
                    Ok(Change::new(&path, root.value(&path)?, cpu))
                });
                let mut changes = changes.collect::<Result<Vec<_>>>()?;
                changes.retain(|change| change.from != change.to);
                results.tune(Warning, found, changes);
            }
            Ok(())
        });
    }
    Ok(())
}
