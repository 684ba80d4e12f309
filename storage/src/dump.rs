//! Prints a partition's files as text and verifies them against each other, without changing them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use penstock_core::batch::{Header, Marker, Record, Records, decompress};
use penstock_core::{LeaderEpoch, Offset, ProducerId};

use crate::disk::{Access, Disk, parent};
use crate::epochs::{self, Epochs};
use crate::index::{offset_entry, time_entry};
use crate::log::{CHECKPOINT_FILE, StoredCheckpoint, txn_entry};
use crate::partition_dir::{self, METADATA_FILE};
use crate::segment::{self, Cursor, SCAN_BYTES, Wait};
use crate::transactions::{AbortedTxn, OpenTxn};
use crate::{AtPath, StorageError};

/// How much of the files to print. Everything is verified at every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Files,
    Batches,
    Records,
}

#[derive(Debug, thiserror::Error)]
pub enum DumpError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("cannot print: {0}")]
    Output(#[from] io::Error),
    #[error("{0} is not a data directory, a partition's directory or a file in one")]
    NothingToShow(String),
}

type Result<T> = std::result::Result<T, DumpError>;

/// Prints a data directory, a partition's directory or one file. Returns the number of problems.
pub fn dump(disk: &dyn Disk, path: &Path, detail: Detail, out: &mut dyn Write) -> Result<usize> {
    let mut dump = Dump { disk, detail, out, files: 0, problems: 0, end: None, batches: None };
    match disk.list(path) {
        Ok(names) => {
            dump.partition(path, &names)?;
            for found in partition_dir::scan(disk, &[path.into()])?.partitions {
                dump.partition(&found.path, &disk.list(&found.path)?)?;
            }
        }
        Err(_) => {
            disk.open(path, Access::Read)?;
            dump.file(parent(path), &path.file_name().unwrap_or_default().to_string_lossy())?;
        }
    }
    if dump.files == 0 {
        return Err(DumpError::NothingToShow(path.display().to_string()));
    }
    Ok(dump.problems)
}

/// Each batch's position, max timestamp and, for an abort marker, producer, by last offset.
type Batches = BTreeMap<Offset, (u32, i64, Option<ProducerId>)>;

struct Dump<'a> {
    disk: &'a dyn Disk,
    detail: Detail,
    out: &'a mut dyn Write,
    files: usize,
    problems: usize,
    /// The next offset and the latest epoch, after the batches read so far.
    end: Option<(Offset, LeaderEpoch)>,
    /// The base offset and the batches of the segment that was read last.
    batches: Option<(Offset, Batches)>,
}

/// Formats a batch's producer and its role in a transaction.
fn producer_fields(header: &Header, body: &[u8]) -> String {
    let Some((id, epoch)) = header.producer() else { return String::new() };
    let mut fields = format!(" producer={id}/{epoch}");
    if let Some(batch) = header.sequenced() {
        fields += &format!(" sequence={}..{}", batch.first, batch.last);
    }
    if header.is_transactional() {
        fields += " transactional";
    }
    if let Some(Marker { commits, coordinator_epoch, serial, .. }) = Marker::read(header, body) {
        let kind = if commits { "commit" } else { "abort" };
        let serial = serial.map_or("none".into(), |serial| serial.to_string());
        fields += &format!(" marker={kind} coordinator-epoch={coordinator_epoch} serial={serial}");
    } else if header.is_control() {
        fields += " control";
    }
    fields
}

impl Dump<'_> {
    fn problem(&mut self, what: impl std::fmt::Display) -> Result<()> {
        self.problems += 1;
        Ok(writeln!(self.out, "  PROBLEM: {what}")?)
    }

    fn partition(&mut self, dir: &Path, names: &[String]) -> Result<()> {
        (self.end, self.batches) = (None, None);
        let mut names: Vec<_> = names.iter().collect();
        // Each segment must come before its indexes, which are checked against the segment.
        names.sort_by_key(|name| segment::parse_name(name).map(|f| (f.0, f.1 != segment::LOG)));
        names.into_iter().try_for_each(|name| self.file(dir, name))
    }

    fn file(&mut self, dir: &Path, name: &str) -> Result<()> {
        let part = segment::parse_name(name);
        let kind = part.map_or(name, |part| part.1);
        let show: fn(&mut Self, &Path, Offset) -> Result<()> = match (part.is_some(), kind) {
            (true, segment::LOG) => Self::segment,
            (true, segment::OFFSET_INDEX) => Self::offset_index,
            (true, segment::TIME_INDEX) => Self::time_index,
            (true, segment::TRANSACTION_INDEX) => Self::transaction_index,
            (false, epochs::FILE_NAME) => |dump, path, _| dump.epochs(path),
            (false, CHECKPOINT_FILE) => |dump, path, _| dump.checkpoint(parent(path)),
            (false, METADATA_FILE) => |dump, path, _| dump.topic_id(parent(path)),
            _ => return Ok(()),
        };
        let path = dir.join(name);
        self.files += 1;
        writeln!(self.out, "{}", path.display())?;
        match show(self, &path, part.map_or(Offset(0), |part| part.0)) {
            Err(DumpError::Storage(error)) => self.problem(error),
            other => other,
        }
    }

    /// Calls `each` with every batch up to the first corrupt one, and returns that batch's error.
    fn walk(
        &mut self,
        path: &Path,
        base: Offset,
        mut each: impl FnMut(&mut Self, u32, &Header, &[u8]) -> Result<()>,
    ) -> Result<Option<io::Error>> {
        let file = self.disk.open(path, Access::Read)?;
        let size = file.size().at("read", path)?.min(u32::MAX.into()) as u32;
        let mut cursor = Cursor::new(&*file, size, SCAN_BYTES, Wait::Allowed);
        let (mut position, mut batches, mut fault) = (0, Batches::new(), None);
        while position < size && fault.is_none() {
            let header = cursor.header(position);
            match header.and_then(|header| Ok((header, cursor.records(position, &header)?))) {
                Ok((header, records)) => {
                    each(self, position, &header, records)?;
                    let abort = Marker::read(&header, records).filter(|marker| !marker.commits);
                    let entry = (position, header.max_timestamp(), abort.map(|it| it.producer));
                    batches.insert(header.last_offset(), entry);
                    position += header.size() as u32;
                }
                Err(error) => fault = Some(error),
            }
        }
        self.batches = Some((base, batches));
        Ok(fault)
    }

    fn segment(&mut self, path: &Path, base: Offset) -> Result<()> {
        let (end, epoch) = self.end.unwrap_or((base, LeaderEpoch::NONE));
        if end != base {
            self.problem(format!("the segment before this one ends at offset {end}"))?;
        }
        self.end = Some((base, epoch));
        let (mut batches, mut records, mut bytes) = (0, 0, 0);
        let (mut commits, mut aborts) = (0, 0);
        let fault = self.walk(path, base, |dump, position, header, body| {
            (batches, bytes) = (batches + 1, bytes + header.size());
            records += i64::from(header.record_count());
            if let Some(marker) = Marker::read(header, body) {
                *(if marker.commits { &mut commits } else { &mut aborts }) += 1;
            }
            dump.batch(position, header, body)
        })?;
        writeln!(self.out, "  {batches} batches, {records} records, {bytes} bytes")?;
        if commits + aborts > 0 {
            writeln!(self.out, "  {commits} commit markers, {aborts} abort markers")?;
        }
        fault.map_or(Ok(()), |fault| self.problem(fault))
    }

    fn batch(&mut self, position: u32, header: &Header, body: &[u8]) -> Result<()> {
        let (first, last) = (header.base_offset(), header.last_offset());
        let epoch = header.leader_epoch();
        if self.detail >= Detail::Batches {
            let codec = header.codec().map_or("unknown".into(), |codec| format!("{codec:?}"));
            let clock = if header.has_log_append_time() { "LogAppendTime" } else { "CreateTime" };
            let producer = producer_fields(header, body);
            writeln!(
                self.out,
                "  offsets={first}..{last} position={position} size={} epoch={epoch} codec={} \
                 {clock}={}{producer}",
                header.size(),
                codec.to_lowercase(),
                header.max_timestamp(),
            )?;
        }
        let before = self.end.replace((header.next_offset(), epoch));
        if let Some((end, latest)) = before.filter(|before| first < before.0 || epoch < before.1) {
            self.problem(format!(
                "at byte {position}, offset {first} of epoch {epoch} stands where offset {end} and \
                 epoch {latest}, or later ones, should"
            ))?;
        }
        let mut scratch = Vec::new();
        let plain = (header.codec())
            .and_then(|codec| decompress(codec, body, i32::MAX as usize, &mut scratch).ok());
        let mut count = 0;
        for record in Records::new(plain.unwrap_or_default()).map_while(|record| record.ok()) {
            count += 1;
            if self.detail >= Detail::Records {
                self.record(header, &record)?;
            }
        }
        if count != header.record_count() {
            let stated = header.record_count();
            self.problem(format!("at byte {position}, {count} of {stated} records can be read"))?;
        }
        Ok(())
    }

    fn record(&mut self, header: &Header, record: &Record) -> Result<()> {
        let text = |field: Option<&[u8]>| match field.map(|bytes| (str::from_utf8(bytes), bytes)) {
            Some((Ok(text), _)) => format!("{text:?}"),
            Some((_, bytes)) => format!("\"{}\"", bytes.escape_ascii()),
            None => "null".into(),
        };
        Ok(writeln!(
            self.out,
            "    offset={} timestamp={} headers={} key={} value={}",
            header.base_offset() + record.offset_delta.into(),
            header.timestamp_at(record.timestamp_delta),
            record.header_count,
            text(record.key),
            text(record.value),
        )?)
    }

    /// Checks each entry of an index. `describe` returns an entry's offset, its line of output, and
    /// whether it matches the segment.
    fn index<const N: usize>(
        &mut self,
        path: &Path,
        base: Offset,
        describe: impl Fn(&[u8; N], &Batches) -> (Offset, String, bool),
    ) -> Result<()> {
        if self.batches.as_ref().is_none_or(|batches| batches.0 != base) {
            self.walk(&path.with_extension(segment::LOG), base, |_, _, _, _| Ok(()))?;
        }
        let contents = self.disk.read(path)?.unwrap_or_default();
        let (entries, rest) = contents.as_chunks::<N>();
        // Kafka pads the active segment's indexes with zeros.
        let entries = &entries[..entries.iter().rposition(|e| *e != [0; N]).map_or(0, |at| at + 1)];
        let mut before = Offset::NONE;
        for entry in entries {
            let (_, batches) = self.batches.as_ref().expect("the segment was just read");
            let (offset, line, matches) = describe(entry, batches);
            if !matches || offset <= before {
                self.problem(format!("{line} does not match the segment"))?;
            } else if self.detail >= Detail::Batches {
                writeln!(self.out, "  {line}")?;
            }
            before = offset;
        }
        writeln!(self.out, "  {} entries", entries.len())?;
        if rest.is_empty() { Ok(()) } else { self.problem("the last entry is truncated") }
    }

    fn offset_index(&mut self, path: &Path, base: Offset) -> Result<()> {
        self.index(path, base, |entry, batches| {
            let (relative, position) = offset_entry(entry);
            let offset = base + relative;
            let matches = batches.get(&offset).is_some_and(|batch| batch.0 == position);
            (offset, format!("offset={offset} position={position}"), matches)
        })
    }

    fn time_index(&mut self, path: &Path, base: Offset) -> Result<()> {
        self.index(path, base, |entry, batches| {
            let (timestamp, relative) = time_entry(entry);
            let offset = base + relative;
            let matches = batches.get(&offset).is_some_and(|batch| batch.1 == timestamp);
            (offset, format!("timestamp={timestamp} offset={offset}"), matches)
        })
    }

    fn transaction_index(&mut self, path: &Path, base: Offset) -> Result<()> {
        self.index(path, base, |entry, batches| {
            let (AbortedTxn { producer, first, last, last_stable }, is_known) = txn_entry(entry);
            let is_marked = batches.get(&last).is_some_and(|batch| batch.2 == Some(producer));
            let version = if is_known { "" } else { " (of an unknown version)" };
            let line = format!(
                "aborted producer={producer} offsets={first}..{last} last-stable={last_stable}{version}"
            );
            (last, line, is_known && is_marked && first < last && last_stable <= last + 1)
        })
    }

    fn epochs(&mut self, path: &Path) -> Result<()> {
        let contents = self.disk.read(path)?.unwrap_or_default();
        let Some(epochs) = str::from_utf8(&contents).ok().and_then(Epochs::from_text) else {
            return self.problem("it is not a list of rising epochs and offsets");
        };
        for (epoch, offset) in epochs.entries() {
            writeln!(self.out, "  epoch {epoch} starts at offset {offset}")?;
        }
        Ok(())
    }

    fn topic_id(&mut self, dir: &Path) -> Result<()> {
        match partition_dir::topic_id(self.disk, dir)? {
            Some(id) => Ok(writeln!(self.out, "  topic id {id}")?),
            None => self.problem("it names no topic id"),
        }
    }

    fn checkpoint(&mut self, dir: &Path) -> Result<()> {
        let Some(stored) = StoredCheckpoint::read(self.disk, dir)? else { return Ok(()) };
        writeln!(
            self.out,
            "  log start {}, recovery point {}, high watermark {}",
            stored.log_start, stored.recovery_point, stored.high_watermark
        )?;
        for (id, producer) in stored.producers.iter().filter(|_| self.detail >= Detail::Batches) {
            let (epoch, next) = (producer.epoch, producer.next_sequence);
            writeln!(self.out, "  producer={id}/{epoch} next sequence={next}")?;
        }
        for (id, OpenTxn { epoch, first, since_ms }) in stored.transactions.open() {
            let line = format!("producer={id}/{epoch} first-offset={first} since={since_ms}");
            writeln!(self.out, "  open transaction {line}")?;
        }
        for (summary, _) in &stored.segments {
            let path = segment::path(dir, summary.base, segment::LOG);
            let size = self.disk.open(&path, Access::Read)?.size().at("read", &path)?;
            if size < summary.size.into() {
                let (name, synced) = (path.display(), summary.size);
                self.problem(format!("{name} has {size} bytes, and {synced} were synced"))?;
            }
        }
        Ok(())
    }
}
