//! `/api/records`, a page of a topic's records, and `/api/record` and `/api/download`, one record.

use bytes::Bytes;
use hyper::StatusCode;
use penstock_client::records::{Record, TxnState};
use penstock_client::{Bounds, Client, Error, Position, TopicPartition};
use penstock_core::Offset;
use penstock_core::access::{Operation, ResourceType};
use serde_json::json;

use super::{ApiResult, HttpError, Query};
use crate::http::Monitor;
use crate::http::records::{Cursor, Filter, Limits, Reading, Shower, read_one};
use crate::http::viewer::Viewer;

const MAX_RECORDS: usize = 200;
/// The most partitions that are read together. An offset for each must fit in a URL.
const MAX_PARTITIONS: usize = 1000;

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::NoSuchTopic(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

fn client_for(monitor: &Monitor, viewer: &Viewer, topic: &str) -> Result<Client, HttpError> {
    viewer.require(Operation::Read, (ResourceType::Topic, topic))?;
    if monitor.inspector.node_status().0.image.topic_named(topic).is_none() {
        return Err(Error::NoSuchTopic(topic.into()).into());
    }
    monitor
        .peers
        .client()
        .map_err(|error| HttpError(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")))
}

/// An offset for each partition, unless it has been offline since the first page. A partition that was
/// added since is not listed.
type Positions = Vec<Option<Offset>>;

/// Reads positions with dots between them.
fn positions(query: &Query, name: &str) -> Result<Option<Positions>, HttpError> {
    let one = |text: &str| (!text.is_empty()).then(|| text.parse().map(Offset)).transpose();
    let parse = |text: &str| text.split('.').map(one).collect::<Result<_, _>>();
    let bad = |_| Error::Invalid(format!("{name} must be offsets with dots between them")).into();
    query.text(name).ok().map(parse).transpose().map_err(bad)
}

/// Without `offset`, `time` or `after`, the page ends at `before` or at the newest records. With both
/// `after` and `before`, it has the newest records between them.
pub(crate) fn records(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    let (name, is_all) =
        (query.text("topic")?, query.text("partition").is_ok_and(|it| it == "all"));
    let index = if is_all { None } else { Some(query.number("partition")?.unwrap_or(0)) };
    let count = query.number("count")?.unwrap_or(50).min(MAX_RECORDS);
    let (offset, time) = (query.number("offset")?.map(Offset), query.number("time")?);
    let (after, has_before) = (positions(query, "after")?, query.text("before").is_ok());
    let before = if query.text("before").is_ok_and(str::is_empty) {
        None
    } else {
        positions(query, "before")?
    };
    let is_backward = has_before || (offset.is_none() && time.is_none() && after.is_none());

    let mut client = client_for(monitor, viewer, name)?;
    let topic = client.topic(name)?;
    let chosen = index.map_or(Ok(topic.partitions.iter().collect()), |it| {
        topic.partition(it).map(|it| vec![it])
    })?;
    if chosen.len() > MAX_PARTITIONS {
        return Err(Error::Invalid(format!(
            "{name} has over {MAX_PARTITIONS} partitions. Choose one"
        ))
        .into());
    }
    let answers = |leader: Option<_>| leader.is_some_and(|it| !client.unresponsive.contains(&it));
    let online = Vec::from_iter(
        chosen.iter().filter(|it| !is_all || answers(it.leader)).map(|it| it.id.clone()),
    );
    let bounds = client.bounds(&online)?;
    let times = time.map(|ms| client.list_offsets(&online, Position::Time(ms))).transpose()?;
    let (mut cursors, mut origins, mut has_place) = (Vec::new(), Vec::new(), Vec::new());
    for (at, id) in chosen.iter().map(|it| &it.id).enumerate() {
        let given =
            |all: &Option<Positions>| all.as_ref()?.get(at).copied().unwrap_or(Some(Offset(0)));
        let start = given(&after).or(offset).or_else(|| times.as_ref()?.get(id).copied());
        // A partition without a leader keeps its place, with nothing to read.
        let place = given(&before).or(start);
        has_place.push(place.is_some() || bounds.contains_key(id));
        let kept = place.unwrap_or(Offset(0));
        let log = bounds.get(id).copied().unwrap_or(Bounds { start: kept, end: kept });
        let left =
            log.nearest(start.unwrap_or(log.start))..log.nearest(given(&before).unwrap_or(log.end));
        origins.push((log, left.clone()));
        cursors.push(Cursor { id: id.clone(), left });
    }

    let decoder = monitor.decoder.as_ref();
    let filter = &Filter::new(["key", "header", "text"].map(|name| query.text(name).ok()), decoder);
    let reading = Reading {
        filter,
        shower: &Shower { limits: Limits::IN_LIST, decoder },
        is_backward,
        count,
    };
    let records = reading.run(&mut client, &mut cursors)?;
    let read = cursors.iter().zip(&origins).map(|(now, (_, was))| {
        if is_backward { now.left.end..was.end } else { was.start..now.left.start }
    });
    let joined = |offsets: &mut dyn Iterator<Item = Offset>| {
        let text =
            |(offset, has): (Offset, &bool)| if *has { offset.to_string() } else { String::new() };
        Vec::from_iter(offsets.zip(&has_place).map(text)).join(".")
    };
    let logs = || read.clone().zip(origins.iter().map(|it| it.0));
    let page = json!({
        "start_offset": index.map(|_| origins[0].0.start),
        "end_offset": index.map(|_| origins[0].0.end),
        "records": records,
        "older": joined(&mut read.clone().map(|it| it.start)),
        "newer": joined(&mut read.clone().map(|it| it.end)),
        "offsets_read": read.clone().map(|it| (it.end - it.start).max(0)).sum::<i64>(),
        "offsets_older": logs().map(|(read, log)| read.start - log.start).sum::<i64>(),
        "offsets_newer": logs().map(|(read, log)| log.end - read.end).sum::<i64>(),
        "offsets_left": cursors.iter().map(|it| (it.left.end - it.left.start).max(0)).sum::<i64>(),
        "offline_partitions": Vec::from_iter(chosen.iter().filter(|it| !bounds.contains_key(&it.id)).map(|it| it.id.index)),
    });
    Ok(page.to_string())
}

type Found = (TopicPartition, Offset, Record, Option<TxnState>);

fn find(monitor: &Monitor, viewer: &Viewer, query: &Query) -> Result<Found, HttpError> {
    let id = TopicPartition::new(query.text("topic")?, query.number("partition")?.unwrap_or(0));
    query.text("offset")?;
    let (offset, mut client) =
        (Offset(query.number("offset")?.unwrap_or(0)), client_for(monitor, viewer, &id.topic)?);
    client.topic(&id.topic)?.partition(id.index)?;
    let log = client.bounds(std::slice::from_ref(&id))?[&id];
    let found = if (log.start..log.end).contains(&offset) {
        read_one(&mut client, &id, offset)?
    } else {
        None
    };
    let missing = || {
        let why = match offset {
            _ if offset < log.start => "retention has deleted it",
            _ if offset >= log.end => "the log has not got there",
            _ => "compaction has removed it, or it is a transaction's marker",
        };
        HttpError(StatusCode::NOT_FOUND, format!("{id} has no record at offset {offset}: {why}"))
    };
    let (record, state) = found.ok_or_else(missing)?;
    Ok((id, offset, record, state))
}

pub(crate) fn record(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    let (id, offset, record, state) = find(monitor, viewer, query)?;
    let shower = Shower { limits: Limits::ALONE, decoder: monitor.decoder.as_ref() };
    Ok(shower.record(id.index, offset, &record, state).to_string())
}

/// The bytes of a record's key or value, with a name for their file. A topic's name has only letters,
/// digits and `._-`.
pub(crate) fn download(
    monitor: &Monitor,
    viewer: &Viewer,
    query: &Query,
) -> Result<(String, Bytes), HttpError> {
    let (id, offset, record, _) = find(monitor, viewer, query)?;
    let (part, bytes) = match query.text("part")? {
        "key" => ("key", record.key),
        "value" => ("value", record.value),
        _ => return Err(Error::Invalid("part must be key or value".into()).into()),
    };
    let bytes = bytes
        .ok_or_else(|| HttpError(StatusCode::NOT_FOUND, format!("the record's {part} is null")))?;
    Ok((format!("{id}-{offset}.{part}"), bytes))
}
