//! Checks that clients can reach each broker, and that leadership is balanced.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use penstock_client::units::counted;
use penstock_client::{Client, Metadata};
use penstock_core::NodeId;

use super::{Check, Cluster};
use crate::report::CheckResults;
use crate::report::Severity::{Critical, Warning};

/// Tries each live broker once at its advertised address, and describes each failure.
pub fn unreachable(metadata: &Metadata, client: &mut Client) -> BTreeMap<NodeId, String> {
    let faults = metadata.brokers.iter().filter_map(|broker| {
        let (id, address) = (broker.id, &broker.address);
        let twin = metadata.brokers.iter().find(|b| b.id != id && b.address == *address);
        let fault = match (twin, client.cluster_id_at(id)) {
            (Some(twin), _) => format!("so does broker {}", twin.id),
            (None, Err(error)) => format!("from here that fails: {error}"),
            (None, Ok(found)) if found == metadata.cluster_id => return None,
            (None, Ok(_)) => "from here that leads to another cluster".into(),
        };
        Some((id, format!("broker {id} advertises {address}, and {fault}")))
    });
    faults.collect()
}

pub const ADVERTISED_ADDRESS: Check = Check {
    id: "advertised-address",
    why: "Clients use the bootstrap address only to learn the advertised ones, so they connect \
          and then can neither produce nor fetch.",
    run: advertised_address,
};

fn advertised_address(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let live = cluster.metadata.brokers.len();
    ensure!(live > 0, "the cluster names no live broker");
    for (id, found) in &cluster.unreachable {
        let restart = "penstock start ... --override advertised.listeners=NAME://HOST:PORT";
        results.find(Critical, found, [format!("{restart}  # on broker {id}")]);
    }
    if cluster.unreachable.is_empty() {
        results.pass(format!("{} answered", counted(live, "live broker")));
    }
    Ok(())
}

pub const LEADER_SKEW: Check = Check {
    id: "leader-skew",
    why: "A leader takes all of its partition's produces and most of its fetches, so the busiest \
          broker saturates while the others have room.",
    run: leader_skew,
};

/// Whether leadership is skewed. Small counts cannot be even, so a difference of two partitions is
/// allowed.
fn is_skewed(most: usize, fewest: usize, total: usize, brokers: usize) -> bool {
    most > fewest + 2 && most * brokers * 5 > total * 6
}

fn leader_skew(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let metadata = &cluster.metadata;
    let led = |id| metadata.partitions().filter(|partition| partition.leader == Some(id)).count();
    let mut counts: Vec<_> = metadata.brokers.iter().map(|one| (led(one.id), one.id)).collect();
    counts.sort();
    let [(fewest, idlest), .., (most, busiest)] = counts[..] else {
        results.pass("there is no other live broker to share with");
        return Ok(());
    };
    let total = counts.iter().map(|(count, _)| count).sum();
    let all = counted(total, "partition");
    let found =
        format!("broker {busiest} leads {most} of {all}, and broker {idlest} leads {fewest}");
    if is_skewed(most, fewest, total, counts.len()) {
        results.find(Warning, found, [cluster.command("cluster rebalance")]);
    } else {
        results.pass(found);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::is_skewed;

    #[test]
    fn skew_is_a_fifth_over_the_mean_and_more_than_rounding() {
        for (counts, skewed) in
            [([2, 0, 0], false), ([3, 0, 0], true), ([120, 95, 85], false), ([121, 90, 89], true)]
        {
            assert_eq!(
                is_skewed(counts[0], counts[2], counts.iter().sum(), 3),
                skewed,
                "{counts:?}"
            );
        }
    }
}
