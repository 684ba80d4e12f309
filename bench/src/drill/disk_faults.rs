//! The faults that drills inject into a leader's storage, without root.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use penstock_host::SuspendedThreads;

use super::EventKind::{Fault, Repair, State};
use super::faults::recover;
use super::scenario::Scenario;

/// A position among the records of a segment's first batch.
const DAMAGED_BYTE: u64 = 100;

/// Suspends the threads that do one log directory's I/O. To the rest of the broker, that is a disk
/// which never answers.
pub(super) fn leaders_disk_hangs(scenario: &mut Scenario) -> Result<()> {
    let (leader, nodes) = (scenario.await_full_isr()?, &scenario.cluster.nodes);
    let holds = |dir: &usize| {
        nodes.dir().join(format!("node-{leader}/{dir}/{}", scenario.dir_name())).exists()
    };
    let dir = (0..2).find(holds).context("the leader has no directory for the partition")?;
    let process = nodes.processes.pid(leader).context("the leader has ended")?;
    let threads =
        SuspendedThreads::new(process.as_raw(), |name| name.contains(&format!("-{dir}-")))?;
    scenario.log(Fault, format!("the disk of node {leader}, the leader, hangs"));
    let state = scenario
        .await_state("a failover", |it| it.leader.is_some() && !it.isr.contains(&leader))?;
    scenario.await_writes()?;
    let successor = state.leader.expect("it was tested");
    scenario
        .log(State, format!("node {leader} still runs, node {successor} leads, and writes go on"));
    drop(threads);
    scenario.log(Repair, format!("the disk of node {leader} answers again"));
    recover(scenario)
}

pub(super) fn leaders_segment_is_damaged(scenario: &mut Scenario) -> Result<()> {
    let leader = scenario.await_full_isr()?;
    let name = format!("node-{leader}/{}/{:020}.log", scenario.dir_name(), 0);
    let file =
        File::options().read(true).write(true).open(scenario.cluster.nodes.dir().join(name))?;
    let read = || {
        let mut byte = [0];
        file.read_exact_at(&mut byte, DAMAGED_BYTE).map(|()| byte[0])
    };
    let intact = read()?;
    file.write_all_at(&[!intact], DAMAGED_BYTE)?;
    file.sync_data()?;
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    scenario.log(Fault, format!("a byte changes in the segment of node {leader}, the leader"));
    let state =
        scenario.await_state("a new leader", |it| it.leader.is_some_and(|id| id != leader))?;
    let successor = state.leader.expect("it was tested");
    scenario.log(State, format!("node {leader} has found the damage, and node {successor} leads"));
    scenario.until("the repair", |_, _| read().is_ok_and(|byte| byte == intact).then_some(()))?;
    scenario.log(Repair, format!("node {leader} has restored the byte from another replica"));
    recover(scenario)
}
