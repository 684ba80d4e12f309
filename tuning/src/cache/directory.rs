//! Scans a log directory of Penstock or Kafka without a running node, using only its files' names,
//! sizes and times.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use penstock_client::TopicPartition;

use super::{Anchor, Report, ScannedLog, Segment};

/// Reports on a directory of partitions, or on one partition's directory.
pub fn scan_directory(dir: &Path) -> Result<Report> {
    let unreadable = |dir: &Path| format!("cannot read {}", dir.display());
    let dir = &dir.canonicalize().with_context(|| unreadable(dir))?;
    let (mut logs, mut is_formatted) = (Vec::new(), false);
    for entry in fs::read_dir(dir).with_context(|| unreadable(dir))? {
        let path = entry.with_context(|| unreadable(dir))?.path();
        is_formatted |= path.ends_with("meta.properties");
        logs.extend(log(&path).with_context(|| unreadable(&path))?);
    }
    if logs.is_empty() {
        logs.extend(log(dir).with_context(|| unreadable(dir))?);
    }
    ensure!(
        is_formatted || !logs.is_empty(),
        "{} holds no partitions. Name one of a broker's log.dirs, or a TOPIC-N directory in it",
        dir.display()
    );
    let logs = logs.into_iter().map(|(id, segments)| ScannedLog::scan(id, None, None, &segments));
    Ok(Report::new(
        &logs.collect::<Result<Vec<_>>>()?,
        Default::default(),
        unix_ms(SystemTime::now()),
    ))
}

fn unix_ms(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Lists a partition's segments. Returns `None` unless `dir` is named TOPIC-N and has a segment.
fn log(dir: &Path) -> std::io::Result<Option<(TopicPartition, Vec<Segment>)>> {
    let name = dir.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
    let id = name.and_then(|(topic, index)| Some(TopicPartition::new(topic, index.parse().ok()?)));
    let Some(id) = id.filter(|_| dir.is_dir()) else { return Ok(None) };
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".log"));
        let Some(base) = name.and_then(|base| base.parse::<i64>().ok()) else { continue };
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => files.push((base, path, metadata)),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    files.sort_by_key(|file| file.0);
    let mut last_written = None;
    let segments = files.into_iter().map(|(base, path, metadata)| {
        let written = metadata.modified().map_or(0, unix_ms);
        // A file that was copied or compacted is younger than its contents.
        let created = metadata.created().ok().map(unix_ms).filter(|created| *created <= written);
        let wall_ms = created.or(last_written).unwrap_or(written);
        last_written = Some(written);
        let anchors = vec![Anchor { position: 0, offset: Some(base), wall_ms }];
        Segment { path, size: metadata.len(), anchors, end_offset: None }
    });
    let segments: Vec<_> = segments.collect();
    Ok((!segments.is_empty()).then_some((id, segments)))
}
