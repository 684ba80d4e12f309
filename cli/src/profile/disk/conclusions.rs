//! What a disk means for the broker, in sentences and one table.

use penstock_bench::results::summary::Table;
use penstock_client::units::show_size;
use penstock_tuning::disk::{Estimate, Profile};

use super::rows::{latency, operations, rate};

pub const HEADING: &str = "What this disk means for the broker";

pub fn paragraphs(profile: &Profile, estimate: &Estimate) -> Vec<String> {
    let in_memory = profile.is_in_memory.then(|| {
        "The filesystem is in memory. These figures describe no disk, and a sync makes nothing \
         durable."
            .into()
    });
    let cold_reads = estimate.cold_read_bytes_per_second.map(|cold| {
        format!(
            "A consumer that has fallen out of the page cache reads {}, and shares the disk with \
             the appends.",
            rate(cold)
        )
    });
    let paragraphs = [in_memory, ingest(profile, estimate), cold_reads, flush(estimate)];
    paragraphs.into_iter().flatten().collect()
}

fn ingest(profile: &Profile, estimate: &Estimate) -> Option<String> {
    let (sustained, peak) =
        (estimate.ingest_bytes_per_second?, estimate.peak_ingest_bytes_per_second?);
    let headroom = (peak > sustained).then(|| {
        format!(" More shards may append faster, but not past the device's best, {}.", rate(peak))
    });
    Some(format!(
        "The disk sustains an ingest of {}.{} Follower replicas count too, so at a replication \
         factor of 3 producers can send {} for each such disk in the cluster. The figures come from \
         a file of {}: a write cache or burst credits may run out later, which a larger --size and \
         --duration show.",
        rate(sustained),
        headroom.unwrap_or_default(),
        rate(sustained / 3.0),
        show_size(profile.file_bytes),
    ))
}

fn flush(estimate: &Estimate) -> Option<String> {
    let (_, sync) = estimate.flushes.first()?;
    Some(format!(
        "With flush.messages=1, a small produce to an idle partition waits {} for the disk, and {} \
         at p99. That is the least: these syncs ran back to back, and an idle disk and CPU take time \
         to wake. A produce that arrives during its partition's sync waits for that sync and then \
         its own, so up to twice as long. With acks=all, the followers' syncs come on top.",
        latency(sync.p50),
        latency(sync.p99),
    ))
}

/// The latency of a synced append by the number of partitions. `None` if only one was measured.
pub fn flush_table(estimate: &Estimate) -> Option<Table> {
    let headings = ["Partitions syncing at once", "Syncs/s", "p50", "p99"].map(String::from);
    let rows = estimate.flushes.iter().map(|(partitions, sync)| {
        vec![partitions.to_string(), operations(sync), latency(sync.p50), latency(sync.p99)]
    });
    (estimate.flushes.len() > 1).then(|| [headings.into()].into_iter().chain(rows).collect())
}
