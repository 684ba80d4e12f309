//! The faults. Each finds the partition whole, and leaves it whole and taking writes. They are the
//! same under any settings, which alone decide the damage.

use anyhow::Result;

use super::EventKind::{Fault, State};
use super::act::Act;
use crate::Acks;

pub(super) type Script = fn(&mut Act) -> Result<()>;

fn recover(act: &mut Act) -> Result<()> {
    let leader = act.await_whole()?;
    act.await_writes()?;
    act.log(State, format!("node {leader} leads, every copy is in sync, and writes go on"));
    Ok(())
}

/// With a node missing: sees whether the rest take writes.
fn observe(act: &mut Act, running_copies: usize) -> Result<()> {
    let leader = act.await_whole()?;
    let minimum =
        act.settings.topic_config.get("min.insync.replicas").and_then(|it| it.parse().ok());
    if act.settings.acks == Acks::All && Some(running_copies) < minimum {
        act.await_error("NotEnoughReplicas")?;
        act.log(State, format!("node {leader} leads with too few copies, and refuses writes"));
    } else {
        act.await_writes()?;
        act.log(State, format!("node {leader} leads without it, and writes go on"));
    }
    Ok(())
}

/// What reaches the hung leader's socket dies with it.
pub(super) fn leader_restarts(act: &mut Act) -> Result<()> {
    let leader = act.await_whole()?;
    act.freeze(leader, "the leader");
    if act.settings.acks == Acks::None { act.await_writes() } else { act.await_attempts() }?;
    act.kill(leader, "the leader");
    act.restart(leader)?;
    recover(act)
}

pub(super) fn leader_dies_ahead(act: &mut Act) -> Result<()> {
    let leader = act.await_whole()?;
    let followers = act.replicas_but(leader);
    followers.iter().for_each(|id| act.freeze(*id, "a follower"));
    // A fetch that was waiting may still be answered with some of the first stretch.
    for _ in 0..2 {
        if act.settings.acks == Acks::All { act.await_attempts() } else { act.await_writes() }?;
    }
    act.kill(leader, "the leader");
    followers.iter().for_each(|id| act.thaw(*id));
    observe(act, followers.len())?;
    act.restart(leader)?;
    recover(act)
}

pub(super) fn reply_is_lost(act: &mut Act) -> Result<()> {
    let leader = act.await_whole()?;
    act.log(Fault, format!("a reply from node {leader}, the leader, is lost with its connection"));
    act.stage.proxies[leader - 1].lose_a_reply();
    act.until("a reply to lose", |act, _| {
        (!act.stage.proxies[leader - 1].is_armed()).then_some(())
    })?;
    recover(act)
}

/// Returns the follower that is now down, and the leader.
fn kill_a_follower(act: &mut Act) -> Result<(usize, usize)> {
    let leader = act.await_whole()?;
    let followers = act.replicas_but(leader);
    act.kill(followers[0], "a follower");
    observe(act, followers.len())?;
    Ok((followers[0], leader))
}

pub(super) fn only_a_stale_replica_is_left(act: &mut Act) -> Result<()> {
    let (stale, leader) = kill_a_follower(act)?;
    let current = act.replicas_but(stale);
    for &id in &current {
        act.kill(id, if id == leader { "the leader" } else { "in sync" });
    }
    act.restart(stale)?;
    let setting = act.settings.topic_config.get("unclean.leader.election.enable");
    if setting.is_some_and(|it| it == "true") {
        act.await_state("an unclean election", |state| state.leader == Some(stale))?;
        act.log(State, format!("node {stale} is elected, though it lacks records"));
        act.await_writes()?;
    } else {
        act.await_attempts()?;
        act.await_state("the partition to have no leader", |state| state.leader.is_none())?;
        act.log(State, format!("node {stale} lacks records and is not elected, so writes wait"));
    }
    current.into_iter().try_for_each(|id| act.restart(id))?;
    recover(act)
}

/// For a partition of two copies. The leader may have lost its page cache, so it cannot lead again
/// until its log has been compared with the follower's.
pub(super) fn both_copies_drop_out(act: &mut Act) -> Result<()> {
    let (follower, leader) = kill_a_follower(act)?;
    act.kill(leader, "the leader");
    act.restart(leader)?;
    act.await_error("NotLeaderOrFollower")?;
    act.log(State, format!("node {leader} may not lead until node {follower} is back"));
    act.restart(follower)?;
    recover(act)
}

pub(super) fn follower_then_leader_drop_out(act: &mut Act) -> Result<()> {
    let (follower, _) = kill_a_follower(act)?;
    act.restart(follower)?;
    let leader = act.await_whole()?;
    act.kill(leader, "the leader");
    observe(act, act.replicas_but(leader).len())?;
    act.restart(leader)?;
    recover(act)
}
