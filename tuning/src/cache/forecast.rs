//! Forecasts when each consumer group will fall out of the page cache, if consumers and producers
//! keep their rates.

use std::cmp::Reverse;
use std::collections::HashMap;

use penstock_client::TopicPartition;
use penstock_client::groups::{AllOffsets, GroupOffsets};
use penstock_host::memory::PageCache;

use super::eviction::{Eviction, Reader};
use super::pace::{Commits, Members, Pace};
use super::{GroupPosition, Outlook, ScannedLog};

/// A consumer that fetched within this time, from records no older than this, is at the log's end.
const AT_END_MS: i64 = 5000;
/// How many committed offsets a node forecasts for. Each takes more memory here than in its
/// coordinator.
const MAX_OFFSETS: usize = 200_000;

/// Remembers the groups' commits from one scan of a node to the next.
#[derive(Default)]
pub struct Forecaster {
    commits: HashMap<(TopicPartition, String), Commits>,
}

/// A group on one log.
struct Group<'a> {
    name: &'a str,
    offset: i64,
    pace: Pace,
    measured_bytes_per_second: Option<f64>,
    /// Where the group is now, which may be past its committed offset.
    reader: Reader,
}

impl<'a> Group<'a> {
    fn new(
        name: &'a str,
        offset: i64,
        commits: Option<&Commits>,
        log: &ScannedLog,
        now_ms: i64,
    ) -> Self {
        let pace = commits.map_or(Pace::Unknown { may_keep_up: false }, |it| it.pace(log, now_ms));
        let (committed, record_bytes) = (log.position_of(offset), log.record_bytes_from(offset));
        let (position, bytes_per_second) = match pace {
            Pace::KeepsUp { lag_ms: 0 } | Pace::Unknown { may_keep_up: true } => {
                (log.size, log.write_rate(now_ms))
            }
            Pace::KeepsUp { lag_ms } => {
                (log.position_at(now_ms - lag_ms).max(committed), log.write_rate(now_ms))
            }
            Pace::Lags { records_per_second, since_ms } => {
                let rate = records_per_second * record_bytes;
                let read = rate * (now_ms - since_ms) as f64 / 1e3;
                (committed.saturating_add(read as u64).min(log.size), rate)
            }
            Pace::Stopped | Pace::Unknown { .. } => (committed, 0.0),
        };
        let measured_bytes_per_second = match pace {
            Pace::Stopped => Some(0.0),
            _ => commits.and_then(Commits::records_per_second).map(|rate| rate * record_bytes),
        };
        Self {
            name,
            offset,
            pace,
            measured_bytes_per_second,
            reader: Reader { position, bytes_per_second },
        }
    }

    /// `seconds_left` is asked only about a group that lags or has stopped.
    fn forecast(
        &self,
        log: &ScannedLog,
        tail_start: u64,
        seconds_left: impl FnOnce() -> Option<f64>,
    ) -> GroupPosition {
        let (outlook, falls_out_in_seconds) = match self.pace {
            _ if self.reader.position < tail_start => (Outlook::Out, Some(0.0)),
            Pace::KeepsUp { .. } => (Outlook::Safe, None),
            Pace::Unknown { .. } => (Outlook::Unknown, None),
            Pace::Lags { .. } | Pace::Stopped => match seconds_left() {
                Some(seconds) => (Outlook::Falling, Some(seconds.round().max(1.0))),
                None if self.pace == Pace::Stopped => (Outlook::Unknown, None),
                None => (Outlook::Safe, None),
            },
        };
        GroupPosition {
            group: self.name.into(),
            offset: self.offset,
            position_bytes: log.position_of(self.offset),
            lag_records: log.lag_records(self.offset),
            read_bytes_per_second: self.measured_bytes_per_second.map(f64::round),
            is_stopped: self.pace == Pace::Stopped,
            outlook,
            falls_out_in_seconds,
        }
    }
}

fn members(group: &GroupOffsets) -> Members {
    match (group.state == "Empty", group.has_had_members) {
        (false, _) => Members::Present,
        (true, true) => Members::Left,
        (true, false) => Members::Never,
    }
}

/// The groups whose offsets on `is_read` partitions fit within `limit`, in order of name. Groups with
/// members are chosen first, and then those that committed last.
fn within_limit(
    groups: &[GroupOffsets],
    is_read: impl Fn(&TopicPartition) -> bool,
    mut limit: usize,
) -> Vec<&GroupOffsets> {
    let mut chosen = Vec::from_iter(groups);
    chosen.sort_by_cached_key(|group| {
        let last_ms = group.committed.values().filter_map(|(_, at_ms)| *at_ms).max();
        (members(group) != Members::Present, Reverse(last_ms))
    });
    chosen.retain(|group| {
        let offsets = group.committed.keys().filter(|id| is_read(id)).count();
        limit.checked_sub(offsets).map(|rest| limit = rest).is_some()
    });
    chosen.sort_by_key(|group| &group.id);
    chosen
}

/// A log's readers, furthest first: its groups, and any consumer at its end that commits nothing.
fn readers(log: &ScannedLog, groups: &[Group], now_ms: i64) -> Vec<Reader> {
    let mut readers: Vec<_> = groups.iter().map(|group| group.reader).collect();
    let is_end_read = log.consumed.is_some_and(|it| {
        now_ms - it.wall_ms.min(log.written_by_ms(it.offset).unwrap_or(now_ms)) <= AT_END_MS
    });
    if is_end_read && readers.iter().all(|it| it.position < log.position_at(now_ms - AT_END_MS)) {
        readers.push(Reader { position: log.size, bytes_per_second: log.write_rate(now_ms) });
    }
    readers.sort_by_key(|reader| Reverse(reader.position));
    readers
}

impl Forecaster {
    /// Takes in a scan, and forecasts for the replicas that consumers read. Each partition's groups
    /// are in order of name. If any groups are left out, `notes` is told how many.
    pub fn forecast(
        &mut self,
        logs: &[ScannedLog],
        all_offsets: &AllOffsets,
        memory: Option<PageCache>,
        now_ms: i64,
        notes: &mut Vec<String>,
    ) -> HashMap<TopicPartition, Vec<GroupPosition>> {
        let (groups, left_out) = self.groups(logs, all_offsets, now_ms);
        if left_out > 0 {
            notes.push(format!(
                "{left_out} groups have no forecast, as a node follows at most {MAX_OFFSETS} \
                 committed offsets. Groups with members come first."
            ));
        }
        let readers = logs.iter().zip(&groups).map(|(log, groups)| readers(log, groups, now_ms));
        let (readers, eviction) = (Vec::from_iter(readers), std::cell::OnceCell::new());
        let model = || {
            // With no figures from the kernel, the cache is taken to hold just these logs.
            let inactive_bytes = logs.iter().map(ScannedLog::resident_bytes).sum();
            let memory = memory.unwrap_or(PageCache { inactive_bytes, ..PageCache::default() });
            Eviction::new(memory, logs.iter().zip(readers.iter().map(Vec::as_slice)), now_ms)
        };
        let mut forecasts = HashMap::new();
        let read = logs.iter().zip(&groups).zip(&readers).filter(|it| !it.0.1.is_empty());
        for ((log, groups), readers) in read {
            let tail_start = log.tail_start();
            let positions = groups.iter().map(|group| {
                let left = || eviction.get_or_init(model).seconds_left(log, group.reader, readers);
                group.forecast(log, tail_start, left)
            });
            forecasts.insert(log.id.clone(), positions.collect());
        }
        forecasts
    }

    /// The groups on each of `logs`, and how many groups did not fit. Commits on other partitions
    /// are forgotten.
    fn groups<'a>(
        &mut self,
        logs: &[ScannedLog],
        all_offsets: &'a AllOffsets,
        now_ms: i64,
    ) -> (Vec<Vec<Group<'a>>>, usize) {
        let read = logs.iter().enumerate().filter(|(_, log)| log.serves_consumers(now_ms));
        let places: HashMap<_, _> = read.map(|(place, log)| (&log.id, place)).collect();
        let mut earlier = std::mem::take(&mut self.commits);
        let mut groups: Vec<_> = logs.iter().map(|_| Vec::new()).collect();
        let followed = within_limit(&all_offsets.groups, |id| places.contains_key(id), MAX_OFFSETS);
        let left_out = all_offsets.groups.len() - followed.len();
        for group in followed {
            for (id, (committed, at_ms)) in &group.committed {
                let Some(&place) = places.get(id) else { continue };
                let bounds = all_offsets.partitions.get(id).copied().flatten();
                let offset = bounds.map_or(*committed, |bounds| bounds.start.max(*committed)).0;
                let (log, key) = (&logs[place], (id.clone(), group.id.clone()));
                let commits = at_ms.map(|at_ms| {
                    let commit = (committed.0, at_ms);
                    Commits::update(earlier.remove(&key), commit, members(group), log, now_ms)
                });
                groups[place].push(Group::new(&group.id, offset, commits.as_ref(), log, now_ms));
                self.commits.extend(commits.map(|commits| (key, commits)));
            }
        }
        (groups, left_out)
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::{NodeId, Offset};

    use super::super::Consumed;
    use super::*;

    const MEMORY: PageCache = PageCache { free_bytes: 0, active_bytes: 0, inactive_bytes: 20_000 };

    /// A log that grows by 1,000 bytes a second, and whose last 20 s are cached.
    fn log(now_ms: i64) -> ScannedLog {
        ScannedLog::example(
            now_ms as u64,
            std::slice::from_ref(&(now_ms as u64 - 20_000..now_ms as u64)),
        )
    }

    fn group(name: &str, state: &str, id: &TopicPartition, commit: (i64, i64)) -> GroupOffsets {
        GroupOffsets {
            id: name.into(),
            coordinator: NodeId(1),
            state: state.into(),
            is_share: false,
            share_lags: Default::default(),
            has_had_members: true,
            committed: [(id.clone(), (Offset(commit.0), Some(commit.1)))].into(),
            topics: [id.topic.clone()].into(),
        }
    }

    fn scan(
        forecaster: &mut Forecaster,
        log: ScannedLog,
        state: &str,
        (offset, at_ms): (i64, i64),
    ) -> Option<(Outlook, Option<f64>)> {
        let (id, now_ms) = (log.id.clone(), log.size as i64);
        let group = group("group", state, &id, (offset, at_ms));
        let all_offsets = AllOffsets { groups: vec![group], ..AllOffsets::default() };
        let forecasts =
            forecaster.forecast(&[log], &all_offsets, Some(MEMORY), now_ms, &mut Vec::new());
        forecasts.get(&id).map(|all| (all[0].outlook, all[0].falls_out_in_seconds))
    }

    #[test]
    fn a_group_that_keeps_up_raises_no_alarm_though_its_committed_offset_is_evicted() {
        let mut forecaster = Forecaster::default();
        for now_ms in (600_500..700_000).step_by(1000) {
            let at_ms = now_ms - now_ms % 30_000;
            let outlook = if now_ms < 630_000 { Outlook::Unknown } else { Outlook::Safe };
            let found = scan(&mut forecaster, log(now_ms), "Stable", (at_ms, at_ms));
            assert_eq!(found, Some((outlook, None)));
        }
    }

    #[test]
    fn a_slow_group_is_taken_to_have_read_on_since_its_commit() {
        let mut forecaster = Forecaster::default();
        scan(&mut forecaster, log(600_000), "Stable", (600_000, 600_000));
        for (now_ms, left) in [(620_000, 20.0), (635_000, 5.0)] {
            let found = scan(&mut forecaster, log(now_ms), "Stable", (610_000, 620_000));
            assert_eq!(found, Some((Outlook::Falling, Some(left))));
        }
    }

    #[test]
    fn a_stopped_group_falls_and_then_is_out() {
        let at =
            |now_ms| scan(&mut Forecaster::default(), log(now_ms), "Empty", (600_000, 600_000));
        assert_eq!(at(605_000), Some((Outlook::Falling, Some(15.0))));
        assert_eq!(at(621_000), Some((Outlook::Out, Some(0.0))));
    }

    #[test]
    fn at_the_limit_groups_with_members_come_first_and_then_the_latest_commits() {
        let [here, elsewhere] = [0, 1].map(|index| TopicPartition::new("events", index));
        let groups = [
            group("abandoned", "Empty", &here, (0, 10)),
            group("elsewhere", "Empty", &elsewhere, (0, 0)),
            group("recent", "Empty", &here, (0, 20)),
            group("running", "Stable", &here, (0, 0)),
        ];
        let names = |limit| {
            let chosen = within_limit(&groups, |id| *id == here, limit);
            Vec::from_iter(chosen.iter().map(|group| group.id.as_str()))
        };
        assert_eq!(names(1), ["elsewhere", "running"]);
        assert_eq!(names(2), ["elsewhere", "recent", "running"]);
        assert_eq!(names(3), ["abandoned", "elsewhere", "recent", "running"]);
    }

    #[test]
    fn a_follower_has_a_forecast_only_while_consumers_fetch_from_it() {
        let after_fetch_at = |wall_ms: Option<i64>| {
            let consumed = wall_ms.map(|wall_ms| Consumed { offset: 0, bytes: 1, wall_ms });
            let follower = ScannedLog { is_leader: Some(false), consumed, ..log(600_000) };
            scan(&mut Forecaster::default(), follower, "Stable", (0, 600_000))
        };
        assert_eq!(after_fetch_at(None), None);
        assert_eq!(after_fetch_at(Some(100_000)), None);
        assert_eq!(after_fetch_at(Some(590_000)), Some((Outlook::Out, Some(0.0))));
    }
}
