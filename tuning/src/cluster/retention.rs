//! Checks whether retention will let the logs outgrow their disks.
//!
//! A partition's write rate is its number of records from the last hour, times its mean record
//! size.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use penstock_client::units::{counted, show_duration, show_size};
use penstock_client::{Client, LogDir, Position, Topic, TopicPartition, is_compact_only};

use super::{Check, Cluster};
use crate::report::CheckResults;
use crate::report::Severity::{Advice, Warning};

const WINDOW_MS: i64 = 3_600_000;
/// How far ahead growth is projected for a log with longer or unlimited retention.
const HORIZON_MS: f64 = 365.0 * 86_400_000.0;

pub const OVERFILL: Check = Check {
    id: "retention-overfill",
    why: "Retention does not look at free space, and a full disk refuses writes to every \
          partition on it.",
    run: overfill,
};

/// A topic's retention limits. Retention deletes whole segments, so a log peaks one segment above
/// the limits.
#[derive(Clone, Copy)]
struct Retention {
    ms: Option<f64>,
    bytes: Option<f64>,
    segment_ms: f64,
    segment_bytes: f64,
}

impl Retention {
    /// Reads a topic's limits. Returns `None` for a topic that is only compacted, whose size
    /// depends on its keys.
    fn of(cluster: &Cluster, topic: &Topic) -> Result<Option<Self>> {
        let number = |key| cluster.setting::<i64>(topic, key);
        let limit = |key| number(key).map(|n| (0..i64::MAX).contains(&n).then_some(n as f64));
        let retention = Self {
            ms: limit("retention.ms")?,
            bytes: limit("retention.bytes")?,
            segment_ms: number("segment.ms")? as f64,
            segment_bytes: number("segment.bytes")? as f64,
        };
        let policy: String = cluster.setting(topic, "cleanup.policy")?;
        Ok((!is_compact_only(&policy)).then_some(retention))
    }

    /// The largest size that a log can reach at any write rate.
    fn cap(self) -> Option<f64> {
        self.bytes.map(|bytes| bytes + self.segment_bytes)
    }

    /// The largest size that a log will reach at this write rate.
    fn peak(self, bytes_per_ms: f64) -> f64 {
        let segment = self.segment_bytes.min(bytes_per_ms * self.segment_ms);
        let by_age = self.ms.map_or(f64::INFINITY, |ms| bytes_per_ms * ms + segment);
        by_age.min(bytes_per_ms * HORIZON_MS).min(self.cap().unwrap_or(f64::INFINITY))
    }
}

/// What one topic will add to one directory.
#[derive(Clone, Copy, Default)]
struct Growth {
    replicas: usize,
    held: f64,
    /// An upper bound on the size of the replicas' active segments.
    open: f64,
    bytes_per_ms: f64,
    /// The growth at the current write rate.
    expected: f64,
    /// The growth if each log reached its `retention.bytes`.
    allowed: f64,
}

/// For each partition with a reachable leader, the fraction of its records written within
/// `WINDOW_MS`.
fn recent_shares(cluster: &Cluster, client: &mut Client) -> Result<HashMap<TopicPartition, f64>> {
    let answers = |id| cluster.metadata.is_live(id) && !cluster.unreachable.contains_key(&id);
    let led = cluster.metadata.partitions().filter(|one| one.leader.is_some_and(answers));
    let ids: Vec<_> = led.map(|partition| partition.id.clone()).collect();
    let since = Position::Time(Timestamp::now().as_millisecond() - WINDOW_MS);
    let (firsts, bounds) = (client.list_offsets(&ids, since)?, client.bounds(&ids)?);
    let shares = bounds.into_iter().zip(firsts.into_values()).map(|((id, log), first)| {
        (id, (log.end - log.nearest(first)) as f64 / (log.end - log.start).max(1) as f64)
    });
    Ok(shares.collect())
}

fn overfill(cluster: &Cluster, client: &mut Client, results: &mut CheckResults) -> Result<()> {
    let shares = recent_shares(cluster, client)?;
    cluster.each_log_dir(results, |at, dir, results| judge(cluster, at, dir, &shares, results))
}

/// A directory's growth by topic, and the number of replicas whose write rate is unknown.
fn growth<'a>(
    cluster: &'a Cluster,
    dir: &LogDir,
    shares: &HashMap<TopicPartition, f64>,
) -> Result<(BTreeMap<&'a str, Growth>, usize)> {
    let (mut topics, mut unknown) = (BTreeMap::<_, Growth>::new(), 0);
    for (id, size) in &dir.replicas {
        let Some(topic) = cluster.metadata.topic(&id.topic) else { continue };
        let Some(retention) = Retention::of(cluster, topic)? else { continue };
        unknown += usize::from(!shares.contains_key(id));
        let size = *size as f64;
        let rate = size * shares.get(id).unwrap_or(&0.0) / WINDOW_MS as f64;
        let peak = retention.peak(rate).max(size);
        let growth = topics.entry(topic.name.as_str()).or_default();
        growth.replicas += 1;
        growth.held += size;
        growth.open += size.min(retention.segment_bytes);
        growth.bytes_per_ms += if peak > size { rate } else { 0.0 };
        growth.expected += peak - size;
        growth.allowed += retention.cap().unwrap_or(peak).max(size) - size;
    }
    Ok((topics, unknown))
}

fn judge(
    cluster: &Cluster,
    place: &str,
    dir: &LogDir,
    shares: &HashMap<TopicPartition, f64>,
    results: &mut CheckResults,
) -> Result<()> {
    let space = dir.space.with_context(|| format!("the free space of {place} is not given"))?;
    ensure!(!space.is_full(), "{place} is full already");
    let (free, (topics, unknown)) = (space.free_bytes as f64, growth(cluster, dir, shares)?);
    let total = |part: fn(&Growth) -> f64| topics.values().fold(0.0, |sum, one| sum + part(one));
    let size = |bytes: f64| show_size(bytes as u64);
    let (expected, allowed) = (total(|one| one.expected), total(|one| one.allowed));
    let has = format!("{place} has {} free", size(free));
    let grows = format!("{has}, and at the last hour's rate its logs will add {}", size(expected));
    if expected > free {
        let soonest = Duration::from_millis((free / total(|one| one.bytes_per_ms)) as u64);
        let found = format!("{grows}. It may be full in {}", show_duration(soonest));
        results.find(Warning, found, caps(cluster, &topics, free, |one| one.expected)?);
    } else if allowed > free {
        let found = format!("{has}, and retention.bytes lets its logs add {}", size(allowed));
        results.find(Advice, found, caps(cluster, &topics, free, |one| one.allowed)?);
    } else if unknown > 0 {
        let replicas = counted(unknown, "replica");
        results.unchecked(format!("{has}, but no leader gives the rate of {replicas} in it"));
    } else {
        results.pass(grows);
    }
    Ok(())
}

/// Commands that cap the topics which grow most, so that all growth fits in 80% of the free space.
fn caps(
    cluster: &Cluster,
    topics: &BTreeMap<&str, Growth>,
    free: f64,
    added: fn(&Growth) -> f64,
) -> Result<Vec<String>> {
    let mut topics: Vec<_> = topics.iter().collect();
    topics.sort_by(|a, b| added(a.1).total_cmp(&added(b.1)));
    let (mut room, mut commands) = (free * 0.8, Vec::new());
    for (at, (name, growth)) in topics.iter().enumerate() {
        let share = room / (topics.len() - at) as f64;
        room -= share.min(added(growth));
        if let Some(topic) = cluster.metadata.topic(name).filter(|_| added(growth) > share) {
            let each = |bytes: f64| (bytes / growth.replicas as f64) as u64;
            let segment: u64 = cluster.setting(topic, "segment.bytes")?;
            let mut cap = each(growth.held + share);
            if segment > cap / 4 {
                // A segment of the old size stays until retention.bytes has been written after it.
                cap = each(growth.held - growth.open + share);
            }
            let smaller = segment.min((cap / 4).max(1 << 20));
            let mut flags = format!("--config retention.bytes={}", cap.saturating_sub(smaller));
            if smaller < segment {
                flags += &format!(" --config segment.bytes={smaller}");
            }
            let command = cluster.alter(name, &flags);
            commands.push(format!(
                "{command}  # DELETES the oldest records past that size, read or not"
            ));
        }
    }
    commands.reverse();
    Ok(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_peaks_a_segment_above_its_first_limit() {
        for (ms, bytes, rate, peak) in [
            (Some(1000.0), None, 2.0, 2100.0),
            (Some(1000.0), None, 0.5, 550.0),
            (Some(1000.0), Some(500.0), 2.0, 600.0),
            (None, Some(500.0), 2.0, 600.0),
            (None, Some(500.0), 0.0, 0.0),
            (None, None, 2.0, 2.0 * HORIZON_MS),
        ] {
            let retention = Retention { ms, bytes, segment_ms: 100.0, segment_bytes: 100.0 };
            assert_eq!(retention.peak(rate), peak, "{ms:?} {bytes:?} {rate}");
        }
    }
}
