//! Checks whether the controller quorum would survive the loss of a voter.

use anyhow::{Context, Result, anyhow};
use penstock_client::units::counted;
use penstock_client::{Client, VoterState};

use super::{Check, Cluster};
use crate::report::CheckResults;
use crate::report::Severity::{Advice, Critical, Warning};

pub const HEALTH: Check = Check {
    id: "quorum-health",
    why: "Without a majority of the voters, no leader is replaced, no topic is made and no broker \
          can start.",
    run: health,
};

fn health(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let quorum = match &cluster.quorum {
        Ok(quorum) => quorum,
        Err(cause) if cause.is_retriable() => {
            let fix = [
                "penstock start ...  # on each controller that is down",
                "penstock storage recover-quorum --config FILE  # only if a majority is lost for good",
            ];
            results.find(Critical, format!("no active controller answers: {cause}"), fix);
            return Ok(());
        }
        Err(cause) => return Err(anyhow!("{cause}")),
    };
    let margin = match quorum.spare_voters() {
        0 => "no other may stop".into(),
        spare => format!("only {spare} more may stop"),
    };
    for voter in quorum.unhealthy() {
        let (id, all) = (voter.id, counted(quorum.voters.len(), "voter"));
        let fix = match voter.state {
            VoterState::Down => format!("penstock start ...  # on node {id}"),
            _ => cluster.command("cluster status --check") + "  # until it has caught up",
        };
        let found = format!("controller {id} is {}, and of {all} {margin}", voter.state.name());
        results.find(Warning, found, [fix]);
    }
    if quorum.unhealthy().next().is_none() {
        results.pass(format!("{0} of {0} voters keep up", quorum.voters.len()));
    }
    Ok(())
}

pub const SIZE: Check = Check {
    id: "quorum-size",
    why: "With fewer than three voters, the loss of one stops every failover, and the loss of its \
          disk ends the cluster.",
    run: size,
};

fn size(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let quorum = cluster.quorum.as_ref().map_err(|cause| anyhow!("{cause}"));
    let voters = quorum.context("the voters are not known")?.voters.len();
    let found = format!("the quorum has {}", counted(voters, "voter"));
    if voters >= 3 {
        results.pass(found);
    } else {
        let severity = if cluster.metadata.brokers.len() > 1 { Warning } else { Advice };
        let fix = [
            "penstock storage format ... --no-initial-controllers && penstock start ...  # on each new controller".into(),
            cluster.command("cluster voter add ID --address HOST:PORT"),
        ];
        results.find(severity, found, fix);
    }
    Ok(())
}
