//! Adds notes to a run whose figures could mislead.

use penstock_client::units::show_size;

use super::summary::{amount, count, counted};
use super::{Note, Run};

const SATURATED: f64 = 0.9;
/// A delay below this is the ordinary cost of waking a thread.
const LATE_MS: f64 = 1.0;

/// Adds every note that applies. `stored_bytes` is the size of the records in one replica.
pub(super) fn add(run: &mut Run, stored_bytes: u64) {
    let limit = generator_limit(run);
    run.generator.was_limit = limit.is_some();
    let found = [
        ("generator_limited", limit),
        ("rate_not_held", rate_not_held(run)),
        ("throttled", throttled(run)),
        ("closed_loop", closed_loop(run)),
        ("consumers_behind", consumers_behind(run)),
        ("disk_not_tested", disk_not_tested(run, stored_bytes)),
        ("shared_cores", shared_cores(run)),
        ("debug_build", debug_build()),
    ];
    run.notes.extend(found.into_iter().filter_map(|(code, text)| Some(Note::new(code, text?))));
}

fn generator_limit(run: &Run) -> Option<String> {
    let (busy, late_ms) = (run.generator.busy_share, run.generator.lateness_p99_ms);
    let is_paced = run.settings.rate.is_some();
    if busy >= SATURATED && !(is_paced && run.kept_its_rate()) {
        return Some(format!(
            "The generator was the limit, so the broker may take more: one of its threads was busy \
             {:.0}% of the time. Raise --threads, --producers and --consumers, or add hosts.",
            busy * 100.0
        ));
    }
    (is_paced && late_ms > LATE_MS.max(run.produce_latency_ms.p99 / 2.0)).then(|| {
        format!(
            "The generator was the limit on latency: it ran {} ms late at p99, which counts \
             against the broker. Give it cores of its own, or more of them.",
            amount(late_ms)
        )
    })
}

fn rate_not_held(run: &Run) -> Option<String> {
    let rate = run.settings.rate.filter(|_| !run.kept_its_rate())?;
    let mut text = format!(
        "The rate was not held: {} of {} records a second were acknowledged, so latency includes \
         a growing queue.",
        amount(run.records_per_second),
        count(rate)
    );
    if run.unsent > 0 {
        let unsent = count(run.unsent);
        text += &format!(" {unsent} records were never sent, and count with the time they waited.");
    }
    Some(text)
}

fn throttled(run: &Run) -> Option<String> {
    let throttled = run.throttled?;
    let kinds = [(throttled.produce, "produce response"), (throttled.fetch, "fetch response")];
    let kinds = kinds.into_iter().filter(|(it, _)| it.responses > 0).map(|(it, noun)| {
        format!("{} for {} s in all", counted(it.responses, noun), amount(it.total_ms as f64 / 1e3))
    });
    let kinds = kinds.reduce(|produce, fetch| format!("{produce} and {fetch}"))?;
    Some(format!("A quota throttled {kinds}, so the figures show the quota and not the brokers."))
}

fn closed_loop(run: &Run) -> Option<String> {
    let text = "Without --rate, producers slow down with the broker, so latency shows their own \
                queue and hides stalls. Set a rate to judge latency.";
    run.settings.rate.is_none().then(|| text.into())
}

fn consumers_behind(run: &Run) -> Option<String> {
    if run.backlog.is_some_and(|backlog| !backlog.drained_under_load) {
        return Some("The consumers caught up only after the producers had stopped.".into());
    }
    let offered = run.records_per_second * f64::from(run.settings.subscriptions);
    let share = run.consumed_records_per_second / offered;
    let uncommitted = run.settings.transaction_seconds() / run.measured_seconds;
    (run.settings.consumers > 0 && run.backlog.is_none() && share + uncommitted < 0.9).then(|| {
        format!("The consumers fell behind: they read {:.0}% of what was written.", share * 100.0)
    })
}

fn disk_not_tested(run: &Run, stored_bytes: u64) -> Option<String> {
    if run.cluster.is_on_tmpfs {
        let text = "The data was on tmpfs, so the disk was never tested. --data-dir chooses one.";
        return Some(text.into());
    }
    let is_here = !run.cluster.pids.is_empty();
    let brokers = run.cluster.brokers.max(1) as u64;
    let per_broker =
        stored_bytes * u64::from(run.settings.replication_factor.unwrap_or(1)) / brokers;
    let held = per_broker * (run.cluster.pids.len() as u64).clamp(1, brokers);
    let mut chosen = run.settings.topic_config.keys().chain(run.cluster.overrides.keys());
    let mut inherited = run.cluster.topic_settings.iter().flatten();
    let flushes = chosen.any(|key| key.contains("flush."))
        || inherited.any(|(key, value)| key.starts_with("flush.") && value.parse() != Ok(i64::MAX));
    let consequence = match flushes {
        true => "the disk was tested only by flushes, and never read",
        false => "the disk was never tested: writes could wait in the page cache, and reads hit it",
    };
    let size = show_size(held);
    let Some(memory) = run.host.memory_bytes.filter(|_| is_here) else {
        return Some(format!(
            "Each broker took about {size}. If that fitted in its memory, {consequence}."
        ));
    };
    let shown = show_size(memory);
    (held < memory)
        .then(|| format!("The {size} written fitted in {shown} of memory, so {consequence}."))
}

fn shared_cores(run: &Run) -> Option<String> {
    let (brokers, cpus) = (&run.cluster, &run.generator.cpus);
    if cpus.iter().any(|cpu| brokers.cpus.contains(cpu)) {
        return Some("The generator and the brokers shared cores, and delayed each other.".into());
    }
    (brokers.is_own && brokers.cpus.len() < brokers.brokers)
        .then(|| "There were fewer cores than brokers, which delayed each other.".into())
}

pub(crate) fn debug_build() -> Option<String> {
    cfg!(debug_assertions).then(|| "This is a debug build, and many times slower.".into())
}
