//! Checks the CPU frequency governor.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Check, Host};
use crate::report::Severity::Warning;
use crate::report::{Change, CheckResults};
use crate::text::some_of;

const POLICIES: &str = "/sys/devices/system/cpu/cpufreq";
const BEST: &str = "performance";

pub const GOVERNOR: Check = Check {
    id: "cpu-governor",
    why: "A core that slows down while idle serves the next burst slowly, which shows in the \
          tail of the latency.",
    tunes: &["/sys/devices/system/cpu/cpufreq/*/scaling_governor"],
    run: governor,
};

fn governor(host: &Host, results: &mut CheckResults) -> Result<()> {
    let root = &host.root;
    let (mut count, mut changes, mut is_offered) = (0, Vec::new(), true);
    for policy in root.list(POLICIES).iter().filter(|name| name.starts_with("policy")) {
        let file = |name| format!("{POLICIES}/{policy}/{name}");
        // A policy whose CPUs are all offline cannot be read.
        if root.read(&file("affected_cpus")).is_ok_and(|cpus| !cpus.is_empty()) {
            count += 1;
            let current = root.value(&file("scaling_governor"))?;
            if current != BEST {
                is_offered &= root.offers(&file("scaling_available_governors"), BEST)?;
                changes.push(Change::new(&file("scaling_governor"), current, BEST));
            }
        }
    }
    ensure!(count > 0, "the kernel does not control the CPUs' frequency, as in most VMs");
    let names: BTreeSet<_> = changes.iter().map(|change| &change.from).collect();
    let found = format!("{} of {count} frequency policies use {}", changes.len(), some_of(names));
    if changes.is_empty() {
        results.pass(BEST);
    } else if is_offered {
        results.tune(Warning, found, changes);
    } else {
        let load =
            "sudo modprobe cpufreq_performance && sudo cpupower frequency-set -g performance";
        results.find(Warning, found, [load]);
    }
    Ok(())
}
