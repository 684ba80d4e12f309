//! `penstock link verify`.

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use penstock_client::Client;
use penstock_client::links::Difference;
use penstock_client::units::counted;
use serde_json::{Value, json};

use crate::output::{Output, cells, table};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// The topics to compare. Without any, all are
    topics: Vec<String>,
}

fn in_words(difference: Difference) -> &'static str {
    match difference {
        Difference::OnlyHere => "the source lacks the record",
        Difference::OnlyOnSource => "the copy lacks the record",
        Difference::Changed => "the records differ",
    }
}

pub fn run(Args { name, topics }: Args, client: &mut Client, output: Output) -> Result<()> {
    let status = client.link_status(&name)?;
    status.require(&topics).and_then(|()| status.require_any())?;
    let chosen = Vec::from_iter(
        status.topics.iter().filter(|it| topics.is_empty() || topics.contains(&it.name)),
    );
    let policies = client
        .topic_configs(&Vec::from_iter(chosen.iter().map(|it| &*it.name)), &["cleanup.policy"])?;
    let partitions = Vec::from_iter(chosen.iter().flat_map(|topic| &topic.partitions));
    let (bar, mut results) = (ProgressBar::new(partitions.len() as u64), Vec::new());
    for partition in partitions {
        let (id, policy) = (
            &partition.id,
            policies.get(&partition.id.topic).and_then(|it| it.first()?.value.as_ref()),
        );
        let copied = partition.copied().with_context(|| format!("{id} has no leader"))?;
        let verified =
            client.verify_link(id, copied, policy.is_some_and(|it| it.contains("compact")));
        results.push((id, verified.with_context(|| format!("cannot compare {id}"))?));
        bar.inc(1);
    }
    bar.finish_and_clear();
    let differences = results.iter().filter_map(|(id, it)| Some((id, it.difference?)));
    let (different, records) =
        (differences.clone().count(), results.iter().map(|it| it.1.records as usize).sum());
    let rows = differences
        .map(|(id, (offset, kind))| cells([&id.topic, &id.index, &offset, &in_words(kind)]));
    let text = match different {
        0 => format!(
            "Both sides have the same {} in {}.",
            counted(records, "record"),
            counted(results.len(), "partition")
        ),
        _ => table(["TOPIC", ">PARTITION", ">OFFSET", "FIRST DIFFERENCE"], rows),
    };
    let each = results.iter().map(|(id, it)| {
        json!({
            "topic": id.topic,
            "partition": id.index,
            "start_offset": it.offsets.start,
            "end_offset": it.offsets.end,
            "equal_records": it.records,
            "difference": it.difference.map(|(offset, kind)| json!({ "offset": offset, "what": in_words(kind) })),
        })
    });
    output.show(&text, &json!({ "partitions": Value::from_iter(each) }))?;
    ensure!(different == 0, "the sides differ in {}", counted(different, "partition"));
    Ok(())
}
