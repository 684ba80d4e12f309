//! Plans moves between one broker's log directories, and chooses the directories of new replicas.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use penstock_core::NodeId;
use serde::Serialize;

use super::{Reassignment, Usage};
use crate::units::show_size;
use crate::{Error, LogDir, Result, Space, TopicPartition};

/// Two directories count as even while less than this share of the mean would have to move.
const TOLERANCE: f64 = 0.05;
/// The mean size of a directory counts as at least this, so that no data moves for a trifle.
const LEAST_MEAN_BYTES: u64 = 64 << 20;

/// A replica's move from one log directory of its broker to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LogDirMove {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub broker: NodeId,
    pub from: String,
    pub to: String,
    pub size_bytes: u64,
}

/// A directory that may take replicas, as it will be after the moves so far.
struct Target<'a> {
    path: &'a str,
    space: Space,
    replicas: Vec<(Reverse<u64>, &'a TopicPartition)>,
    bytes: u64,
    /// How many of those bytes have yet to be copied here.
    incoming: u64,
}

impl<'a> Target<'a> {
    fn share_with(&self, bytes: u64) -> f64 {
        (self.bytes + bytes) as f64 / self.space.total_bytes.max(1) as f64
    }

    fn add(&mut self, bytes: u64, id: &'a TopicPartition, to_copy: u64) {
        self.replicas.push((Reverse(bytes), id));
        (self.bytes, self.incoming) = (self.bytes + bytes, self.incoming + to_copy);
    }
}

/// The moves that a broker's directories show to be in progress.
pub fn in_progress(broker: NodeId, dirs: &[LogDir]) -> Vec<LogDirMove> {
    let futures = dirs.iter().flat_map(|dir| dir.futures.keys().map(move |id| (id, dir)));
    let moves = futures.filter_map(|(id, to)| {
        let (from, size_bytes) = dirs.iter().find_map(|it| Some((it, *it.replicas.get(id)?)))?;
        let (from, to) = (from.path.clone(), to.path.clone());
        Some(LogDirMove { id: id.clone(), broker, from, to, size_bytes })
    });
    let mut moves: Vec<_> = moves.collect();
    moves.sort_by(|a, b| a.id.cmp(&b.id));
    moves
}

/// Plans the moves that empty the `leaving` directories or, if there are none, that fill each
/// directory in proportion to its size. A move whose `to` is its `from` cancels one in progress.
pub fn moves(
    broker: NodeId,
    dirs: &[LogDir],
    is_cordoned: impl Fn(&str) -> bool,
    leaving: &[String],
) -> Result<Vec<LogDirMove>> {
    let is_leaving = |path: &str| leaving.iter().any(|it| it == path);
    let open = dirs.iter().filter(|dir| !is_cordoned(&dir.path) && !is_leaving(&dir.path));
    let target = |dir: &'_ LogDir| dir.space.filter(|_| !dir.is_offline);
    let targets = open.filter_map(|dir| {
        Some(Target {
            path: &dir.path,
            space: target(dir)?,
            replicas: Vec::new(),
            bytes: 0,
            incoming: 0,
        })
    });
    let (mut targets, mut homeless, mut homes) =
        (Vec::from_iter(targets), Vec::new(), BTreeMap::new());
    for dir in dirs {
        for (id, &bytes) in &dir.replicas {
            let future = dirs.iter().find_map(|it| Some((it, *it.futures.get(id)?)));
            let (bound_for, copied) = future.unwrap_or((dir, bytes));
            homes.insert(id, (&dir.path, &bound_for.path));
            match targets.iter_mut().find(|target| target.path == bound_for.path) {
                Some(target) => target.add(bytes, id, bytes.saturating_sub(copied)),
                None if is_leaving(&bound_for.path) => homeless.push((Reverse(bytes), id)),
                None => {}
            }
        }
    }
    homeless.sort();
    for (Reverse(bytes), id) in homeless {
        let roomy = targets.iter_mut().filter(|it| it.incoming + bytes <= it.space.most_room());
        let rank = |it: &Target| (it.share_with(bytes), it.replicas.len());
        let Some(target) = roomy.reduce(|a, b| if rank(b) < rank(a) { b } else { a }) else {
            return Err(Error::Invalid(format!(
                "no other log directory of broker {broker} is uncordoned and has room for {id}, \
                 which takes {}",
                show_size(bytes)
            )));
        };
        target.add(bytes, id, bytes);
    }
    // Sizes drift, so a plan begins only at twice the difference that it then leaves.
    if leaving.is_empty() && even_out(&mut targets, 2.0 * TOLERANCE) {
        while even_out(&mut targets, TOLERANCE) {}
    }
    let placed = targets.iter().flat_map(|it| it.replicas.iter().map(move |one| (one, it.path)));
    let moves = placed.filter(|((_, id), to)| homes[id].1 != to).map(|(&(bytes, id), to)| {
        let (from, to) = (homes[id].0.clone(), to.into());
        LogDirMove { id: id.clone(), broker, from, to, size_bytes: bytes.0 }
    });
    let mut moves: Vec<_> = moves.collect();
    moves.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(moves)
}

/// Lets each directory give replicas to each that is emptier, and returns whether any did. Every move
/// brings two directories closer, so repeating this comes to an end.
fn even_out(targets: &mut [Target], tolerance: f64) -> bool {
    let sum: u64 = targets.iter().map(|it| it.bytes).sum();
    let least = (sum / targets.len().max(1) as u64).max(LEAST_MEAN_BYTES) as f64 * tolerance;
    targets.sort_by(|a, b| a.share_with(0).total_cmp(&b.share_with(0)));
    let (count, mut has_moved) = (targets.len(), false);
    for pair in (0..count).rev().flat_map(|from| (0..count).map(move |to| [from, to])) {
        let Ok([from, to]) = targets.get_disjoint_mut(pair) else { continue };
        from.replicas.sort();
        for (Reverse(bytes), id) in std::mem::take(&mut from.replicas) {
            let [of_from, of_to] = [&from, &to].map(|it| it.space.total_bytes as f64);
            let excess =
                (from.bytes as f64 * of_to - to.bytes as f64 * of_from) / (of_from + of_to);
            let gain = excess - (excess - bytes as f64).abs();
            if excess > least
                && gain > least.min(bytes as f64 / 2.0)
                && to.incoming + bytes <= to.space.ample_room()
            {
                to.add(bytes, id, bytes);
                (from.bytes, has_moved) = (from.bytes - bytes, true);
            } else {
                from.replicas.push((Reverse(bytes), id));
            }
        }
    }
    has_moved
}

/// Chooses the log directory of each new replica on a broker that has several, by their room. Left to
/// itself, a broker would choose by their numbers of replicas.
pub fn for_new_replicas(reassignments: &[Reassignment], usage: &Usage) -> Result<Vec<LogDirMove>> {
    let added = reassignments.iter().flat_map(|one| one.added().map(move |it| (&one.id, it)));
    let mut added: Vec<_> = added.map(|(id, it)| (usage.weight(id).bytes, id, it)).collect();
    added.sort_by_key(|(bytes, ..)| Reverse(*bytes));
    let (mut taken, mut chosen) = (BTreeMap::<_, u64>::new(), Vec::new());
    for (size_bytes, id, broker) in added.into_iter().filter(|it| it.0 > 0) {
        let Some(dirs) = usage.log_dirs.get(&broker).filter(|dirs| dirs.len() > 1) else {
            continue;
        };
        let rooms = dirs.iter().map(|(path, space)| {
            (space.most_room() - taken.get(&(broker, path)).unwrap_or(&0), path)
        });
        let (_, path) = rooms.max().filter(|(room, _)| *room >= size_bytes).ok_or_else(|| {
            Error::Invalid(format!("no log directory of broker {broker} would have room for {id}"))
        })?;
        *taken.entry((broker, path)).or_default() += size_bytes;
        let (from, to) = (String::new(), path.clone());
        chosen.push(LogDirMove { id: id.clone(), broker, from, to, size_bytes });
    }
    Ok(chosen)
}
