//! The loss of the controller quorum, and its recovery by the steps of the manual.

use anyhow::{Context, Result};
use penstock_host::local_cluster::Signal;

use super::EventKind::{Fault, Repair, State};
use super::cluster::BROKERS;
use super::faults::recover;
use super::scenario::Scenario;

pub(super) fn two_of_three_are_lost(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    let survivor = scenario.replicas_but(leader)[0];
    let lost = scenario.replicas_but(survivor);
    // Both stop before either dies, so that the other cannot go on for a moment with the survivor.
    lost.iter().for_each(|id| scenario.cluster.nodes.processes.freeze(*id));
    for &id in &lost {
        scenario.kill(id, if id == leader { "a voter and the leader" } else { "a voter" });
        let dir = scenario.cluster.nodes.dir().join(format!("node-{id}"));
        std::fs::remove_dir_all(&dir)
            .with_context(|| format!("cannot remove {}", dir.display()))?;
        scenario.log(Fault, format!("node {id} loses its disk"));
    }
    scenario.await_attempts()?;
    scenario.log(State, format!("node {survivor} is no majority, so no leader is elected"));
    scenario.cluster.nodes.processes.terminate(survivor, Signal::SIGTERM);
    scenario.cluster.nodes.recover_quorum(survivor)?;
    scenario.log(
        Repair,
        format!("node {survivor} is stopped, and recover-quorum makes it the only voter"),
    );
    scenario.restart(survivor)?;
    lost.into_iter().try_for_each(|id| scenario.restart(id))?;
    recover(scenario)?;
    let mut client = scenario.cluster.client()?;
    scenario
        .until("three voters", |_, _| client.voter_ids().ok().filter(|it| it.len() == BROKERS))?;
    scenario.log(State, "the emptied nodes have their votes back".into());
    Ok(())
}
