//! `penstock link list` and `status`.

use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::links::LinkStatus;
use penstock_client::units::{show_duration, show_size};
use serde_json::{Value, json};

use crate::output::{Output, cells, commas, labelled_present, or_dash, printable, table, word};
use crate::reassignments::ROWS_SHOWN;

fn lag_cells((records, time): (Option<i64>, Option<Duration>)) -> [String; 2] {
    [or_dash(records), or_dash(time.map(|time| format!("{:.1}", time.as_secs_f64())))]
}

fn state(status: &LinkStatus) -> String {
    let state = word(status.link.state);
    if status.is_healthy() { state } else { format!("{state}, STUCK") }
}

pub fn list(client: &mut Client, output: Output) -> Result<()> {
    let all = client.link_statuses(None)?;
    let rows = all.iter().map(|it| {
        let [records, seconds] = lag_cells(it.lag());
        cells([
            &it.name,
            &commas(&it.link.bootstrap),
            &state(it),
            &it.linked().count(),
            &records,
            &seconds,
        ])
    });
    let text = match all.is_empty() {
        true => "There are no links.".into(),
        false => table(["LINK", "SOURCE", "STATE", ">TOPICS", ">LAG", ">SECONDS"], rows),
    };
    output.show(&text, &json!({ "links": Value::from_iter(all.iter().map(LinkStatus::to_json)) }))
}

/// The survey's problems and notices, a line each.
pub fn remarks(status: &LinkStatus) -> String {
    let problems = status.problems().iter().map(|line| format!("Problem: {}\n", printable(line)));
    problems
        .chain(status.notices().iter().map(|line| format!("Note: {}\n", printable(line))))
        .collect()
}

pub fn show(name: &str, client: &mut Client, output: Output) -> Result<()> {
    let status = client.link_status(name)?;
    let (link, [records, seconds]) = (&status.link, lag_cells(status.lag()));
    let surveyed = link.survey.as_ref();
    let groups = surveyed.map(|(age_ms, survey)| {
        let age = show_duration(Duration::from_millis(*age_ms));
        format!("{} with offsets, read {age} ago", survey.groups)
    });
    let mut sections = vec![labelled_present([
        ("Link", Some(status.name.clone())),
        ("State", Some(state(&status))),
        ("Source", Some(format!("{}, cluster {}", commas(&link.bootstrap), link.source_cluster))),
        (
            "Copies",
            Some(format!(
                "topics {}, groups {}{}",
                link.options.topics,
                link.options.groups,
                if link.options.copies_acls { ", ACLs" } else { "" }
            )),
        ),
        ("Throttle", link.options.throttle.map(|rate| format!("{}/s", show_size(rate.get())))),
        ("Groups", groups),
        ("Lag", status.linked().next().map(|_| format!("{records} records, {seconds} s"))),
    ])];
    let rows = status.topics.iter().map(|topic| {
        let [records, seconds] = lag_cells(topic.lag());
        cells([&topic.name, &topic.partitions.len(), &topic.state(), &records, &seconds])
    });
    sections.extend(
        (!status.topics.is_empty())
            .then(|| table(["TOPIC", ">PARTITIONS", "STATE", ">LAG", ">SECONDS"], rows)),
    );
    let stuck = Vec::from_iter(status.topics.iter().flat_map(|topic| topic.stuck()));
    let rows = stuck.iter().take(ROWS_SHOWN).map(|(it, cause)| {
        cells([
            &it.id.topic,
            &it.id.index,
            &or_dash(it.copied()),
            &if it.stop.is_some() { "stopped" } else { "retrying" },
            cause,
        ])
    });
    sections.extend(
        (!stuck.is_empty())
            .then(|| table(["TOPIC", ">PARTITION", ">COPIED", "STATE", "CAUSE"], rows)),
    );
    if let more @ 1.. = stuck.len().saturating_sub(ROWS_SHOWN) {
        sections.push(format!("and {more} more, which --json lists"));
    }
    if stuck.iter().any(|(it, _)| it.stop.as_ref().is_some_and(|stop| stop.is_skippable)) {
        sections.push(format!(
            "`penstock link resume {name} --skip-deleted` goes on without what the source deleted."
        ));
    }
    if stuck.iter().any(|(it, _)| it.stop.as_ref().is_some_and(|stop| !stop.is_skippable)) {
        sections.push("Delete a stopped topic here to have it copied again, or promote it with --force to keep it.".into());
    }
    sections.push(remarks(&status));
    output.show(&sections.join("\n\n"), &status.to_json())?;
    ensure!(status.is_healthy(), "link {name} is stuck");
    Ok(())
}
