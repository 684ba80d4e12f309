//! The faults that drills inject. Each starts and ends with a full ISR that accepts writes. The
//! steps are the same under any settings, so the settings alone decide the damage.

use anyhow::Result;

use super::EventKind::{Fault, State};
use super::scenario::Scenario;
use crate::Acks;

pub(super) type Script = fn(&mut Scenario) -> Result<()>;

pub(super) fn recover(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    scenario.await_writes()?;
    scenario.log(State, format!("node {leader} leads, every replica is in sync, and writes go on"));
    Ok(())
}

/// Records whether the remaining replicas accept writes while a node is down.
fn observe(scenario: &mut Scenario, running_replicas: usize) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    let minimum =
        scenario.settings.topic_config.get("min.insync.replicas").and_then(|it| it.parse().ok());
    if scenario.settings.acks == Acks::All && Some(running_replicas) < minimum {
        scenario.await_error("NotEnoughReplicas")?;
        let text = format!("node {leader} leads with too few in-sync replicas, and rejects writes");
        scenario.log(State, text);
    } else {
        scenario.await_writes()?;
        scenario.log(State, format!("node {leader} leads without it, and writes go on"));
    }
    Ok(())
}

/// Freezes and then kills the leader, so that the requests in its socket buffer are lost.
pub(super) fn leader_restarts(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    scenario.freeze(leader, "the leader");
    match scenario.settings.acks {
        Acks::None => scenario.await_writes()?,
        _ => scenario.await_attempts()?,
    }
    scenario.kill(leader, "the leader");
    scenario.restart(leader)?;
    recover(scenario)
}

pub(super) fn leader_dies_ahead(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    let followers = scenario.replicas_but(leader);
    followers.iter().for_each(|id| scenario.freeze(*id, "a follower"));
    // Two steps, because a follower's pending fetch may still receive records of the first step.
    for _ in 0..2 {
        match scenario.settings.acks {
            Acks::All => scenario.await_attempts()?,
            _ => scenario.await_writes()?,
        }
    }
    scenario.kill(leader, "the leader");
    followers.iter().for_each(|id| scenario.thaw(*id));
    observe(scenario, followers.len())?;
    scenario.restart(leader)?;
    recover(scenario)
}

pub(super) fn response_is_lost(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    let text = format!("a response from node {leader}, the leader, is lost with its connection");
    scenario.log(Fault, text);
    scenario.cluster.proxies[leader - 1].drop_next_response();
    scenario.until("a response to drop", |scenario, _| {
        (!scenario.cluster.proxies[leader - 1].is_armed()).then_some(())
    })?;
    recover(scenario)
}

/// Kills a follower. Returns the ids of that follower and of the leader.
fn kill_a_follower(scenario: &mut Scenario) -> Result<(usize, usize)> {
    let leader = scenario.await_full_isr()?;
    let followers = scenario.replicas_but(leader);
    scenario.kill(followers[0], "a follower");
    observe(scenario, followers.len())?;
    Ok((followers[0], leader))
}

pub(super) fn only_a_stale_replica_is_left(scenario: &mut Scenario) -> Result<()> {
    let (stale, leader) = kill_a_follower(scenario)?;
    let current = scenario.replicas_but(stale);
    for &id in &current {
        scenario.kill(id, if id == leader { "the leader" } else { "in sync" });
    }
    scenario.restart(stale)?;
    let setting = scenario.settings.topic_config.get("unclean.leader.election.enable");
    if setting.is_some_and(|it| it == "true") {
        scenario.await_state("an unclean election", |state| state.leader == Some(stale))?;
        scenario.log(State, format!("node {stale} is elected, though it lacks records"));
        scenario.await_writes()?;
    } else {
        scenario.await_attempts()?;
        scenario.await_state("the partition to have no leader", |state| state.leader.is_none())?;
        scenario
            .log(State, format!("node {stale} lacks records and is not elected, so writes wait"));
    }
    current.into_iter().try_for_each(|id| scenario.restart(id))?;
    recover(scenario)
}

/// Kills both replicas of a partition with replication factor 2. The leader may have lost its page
/// cache, so it cannot lead again until its log has been compared with the follower's.
pub(super) fn both_replicas_drop_out(scenario: &mut Scenario) -> Result<()> {
    let (follower, leader) = kill_a_follower(scenario)?;
    scenario.kill(leader, "the leader");
    scenario.restart(leader)?;
    scenario.await_error("NotLeaderOrFollower")?;
    scenario.log(State, format!("node {leader} may not lead until node {follower} is back"));
    scenario.restart(follower)?;
    recover(scenario)
}

pub(super) fn follower_then_leader_drop_out(scenario: &mut Scenario) -> Result<()> {
    let (follower, _) = kill_a_follower(scenario)?;
    scenario.restart(follower)?;
    let leader = scenario.await_full_isr()?;
    scenario.kill(leader, "the leader");
    observe(scenario, scenario.replicas_but(leader).len())?;
    scenario.restart(leader)?;
    recover(scenario)
}
