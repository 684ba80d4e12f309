//! Checks that the work of receiving packets is spread over the CPUs.

use anyhow::{Result, ensure};
use penstock_client::units::counted;
use penstock_host::Root;
use penstock_host::cpu_list::{self, Cpus};
use penstock_host::network_cards::{cards, interrupts, served_by};

use super::{Check, Host};
use crate::report::Severity::{Advice, Warning};
use crate::report::{Change, CheckResults};
use crate::text::some_of;

const MOST_CPUS_PER_QUEUE: usize = 4;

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
