//! Starts moves between brokers' log directories, and waits for them. A broker finishes a move by
//! itself, so an interrupted plan is resumed by making it again.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZeroU64;
use std::path::Path;
use std::thread::sleep;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::AlterReplicaLogDirsRequest;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use penstock_core::NodeId;

use crate::plan::log_dirs::{self, LogDirMove};
use crate::reassignment::{POLL_INTERVAL, require_throttle, throttle_fields};
use crate::{Client, Error, LogDir, Progress, Result, TopicPartition, by_topic, check, text};

impl Client {
    /// The paths by which a broker knows these log directories.
    pub fn find_log_dirs(&mut self, broker: NodeId, paths: &[String]) -> Result<Vec<String>> {
        let known = Vec::from_iter(self.current_log_dirs(broker)?.into_iter().map(|dir| dir.path));
        let find = |path: &String| {
            known.iter().find(|it| Path::new(it) == Path::new(path)).cloned().ok_or_else(|| {
                let known = known.join(", ");
                Error::Invalid(format!("broker {broker} has no log directory {path}, only {known}"))
            })
        };
        paths.iter().map(find).collect()
    }

    fn current_log_dirs(&mut self, broker: NodeId) -> Result<Vec<LogDir>> {
        self.retry(|client| {
            client.refresh(Some(&[]))?;
            client.log_dirs(broker)
        })
    }

    /// The moves in progress on one broker, or only those out of the `leaving` directories.
    pub fn log_dir_moves(&mut self, broker: NodeId, leaving: &[String]) -> Result<Vec<LogDirMove>> {
        let mut moves = log_dirs::in_progress(broker, &self.current_log_dirs(broker)?);
        moves.retain(|one| leaving.is_empty() || leaving.contains(&one.from));
        Ok(moves)
    }

    /// The moves that empty a broker's `leaving` directories or, if there are none, that even out all
    /// its directories. Those in progress that the goal needs are among them.
    pub fn plan_log_dirs(&mut self, broker: NodeId, leaving: &[String]) -> Result<Vec<LogDirMove>> {
        let (dirs, cordon) = (self.current_log_dirs(broker)?, self.cordons().remove(&broker));
        let is_cordoned = |path: &str| cordon.as_ref().is_some_and(|cordon| cordon.covers(path));
        let mut moves = log_dirs::moves(broker, &dirs, is_cordoned, leaving)?;
        let mut running = log_dirs::in_progress(broker, &dirs);
        running.retain(|one| {
            (leaving.is_empty() || leaving.contains(&one.from))
                && moves.binary_search_by(|it| it.id.cmp(&one.id)).is_err()
        });
        moves.append(&mut running);
        Ok(moves)
    }

    /// Fails if one of these directories has a replica, or the broker has one that it cannot locate.
    pub fn require_empty_log_dirs(&mut self, broker: NodeId, paths: &[String]) -> Result<()> {
        self.retry(|client| {
            let (cluster, dirs) = (client.metadata(None)?, client.log_dirs(broker)?);
            for partition in cluster.partitions().filter(|it| it.replicas.contains(&broker)) {
                let id = &partition.id;
                match dirs.iter().find(|dir| dir.replicas.contains_key(id)) {
                    Some(LogDir { path, .. }) if paths.contains(path) => {
                        return Err(Error::Invalid(format!(
                            "{id} is still in {path}. Drain again"
                        )));
                    }
                    Some(_) => {}
                    None => {
                        let cause = format!("{id} is offline on broker {broker}, and cannot move");
                        return Err(Error::Unavailable(cause));
                    }
                }
            }
            Ok(())
        })
    }

    /// Starts moves, or changes their throttle. A move to its own `from` cancels one.
    pub fn alter_log_dirs(
        &mut self,
        moves: &[LogDirMove],
        throttle: Option<NonZeroU64>,
    ) -> Result<()> {
        for (broker, request) in requests(moves) {
            if throttle.is_some() {
                let probe = AlterReplicaLogDirsRequest::default()
                    .with_unknown_tagged_fields(throttle_fields(throttle));
                require_throttle(&self.retry(|it| it.call(broker, &probe))?.unknown_tagged_fields)?;
            }
            let request = request.with_unknown_tagged_fields(throttle_fields(throttle));
            for topic in self.retry(|client| client.call(broker, &request))?.results {
                for result in topic.partitions {
                    let id = TopicPartition::new(&topic.topic_name, result.partition_index);
                    if result.error_code == ResponseError::UnsupportedVersion.code() {
                        let cause = "moving between log directories needs feature level 2. Upgrade \
                                     every node, then run `penstock cluster upgrade`";
                        return Err(Error::Invalid(cause.into()));
                    }
                    check(
                        result.error_code,
                        None,
                        format_args!("cannot move {id} on broker {broker}"),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Tells brokers where to put replicas that they are about to get. A broker answers this with an
    /// error even when it complies, and one that does not comply chooses by itself.
    pub(crate) fn prefer_log_dirs(&mut self, chosen: &[LogDirMove]) {
        requests(chosen).into_iter().for_each(|(broker, request)| _ = self.call(broker, &request));
    }

    /// Waits for as long as the moves take. Fails if one ends without its replica having arrived.
    pub fn await_log_dirs(
        &mut self,
        moves: &[LogDirMove],
        mut report: impl FnMut(Progress),
    ) -> Result<()> {
        loop {
            let (mut described, mut progress) = (BTreeMap::new(), Progress::default());
            for one in moves {
                let dirs = match described.entry(one.broker) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(slot) => slot.insert(self.current_log_dirs(one.broker)?),
                };
                let copied = copied(one, dirs)?;
                progress.reassignments += 1;
                progress.reassignments_done += usize::from(copied.is_none());
                progress.bytes += one.size_bytes;
                progress.bytes_done += copied.unwrap_or(u64::MAX).min(one.size_bytes);
            }
            report(progress);
            if progress.reassignments_done == progress.reassignments {
                return Ok(());
            }
            sleep(POLL_INTERVAL);
        }
    }
}

fn requests(moves: &[LogDirMove]) -> BTreeMap<NodeId, AlterReplicaLogDirsRequest> {
    let mut by_dir = BTreeMap::<_, Vec<_>>::new();
    moves.iter().for_each(|one| by_dir.entry((one.broker, &one.to)).or_default().push(&one.id));
    let mut requests = BTreeMap::<_, AlterReplicaLogDirsRequest>::new();
    for ((broker, path), ids) in by_dir {
        let topics = by_topic(
            ids,
            |id| id.index,
            |name, all| AlterReplicaLogDirTopic::default().with_name(name).with_partitions(all),
        );
        let dir = AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics);
        requests.entry(broker).or_default().dirs.push(dir);
    }
    requests
}

/// How much of a replica has been copied, or `None` if it has arrived or is no longer on its broker.
fn copied(one: &LogDirMove, dirs: &[LogDir]) -> Result<Option<u64>> {
    let LogDirMove { id, broker, to, .. } = one;
    let Some(home) = dirs.iter().find(|dir| dir.replicas.contains_key(id) && dir.path != *to)
    else {
        return Ok(None);
    };
    let target = dirs.iter().find(|dir| dir.path == *to);
    let cause = match target.and_then(|dir| dir.futures.get(id)) {
        None => "its move was cancelled, or has failed as the broker's log explains",
        Some(_) if home.damage.iter().any(|(damaged, _)| damaged == id) => {
            "it is damaged. Its move resumes by itself once it is repaired"
        }
        Some(_) if home.is_offline || target.is_some_and(|dir| dir.is_offline) => {
            "one of the two directories hangs. Its move resumes by itself"
        }
        Some(bytes) => return Ok(Some(*bytes)),
    };
    Err(Error::Invalid(format!("{id} has not reached {to} on broker {broker}: {cause}")))
}
