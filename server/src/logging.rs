//! The process's log, on standard error. In a running node a thread of its own writes the lines, so
//! that a full pipe or a hung disk blocks no other thread. Lines that find its queue full are dropped.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

const QUEUED_LINES: usize = 8192;
/// How long a process that is about to exit waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum Entry {
    Line(Vec<u8>),
    /// Is answered once every earlier line has been written.
    Flush(Sender<()>),
}

static QUEUE: OnceLock<SyncSender<Entry>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes one whole line in each write.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(line) };
        if queue.try_send(Entry::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    /// Fails if standard error has not taken the queued lines within [`FLUSH_TIMEOUT`].
    fn flush(&mut self) -> io::Result<()> {
        let Some(queue) = QUEUE.get() else { return Ok(()) };
        let (done, written) = mpsc::channel();
        queue.try_send(Entry::Flush(done)).map_err(|_| io::ErrorKind::WouldBlock)?;
        written.recv_timeout(FLUSH_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

pub(crate) fn start_thread() -> io::Result<()> {
    let (queue, entries) = mpsc::sync_channel(QUEUED_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || write_entries(entries))?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

fn write_entries(entries: Receiver<Entry>) {
    let mut reported = 0;
    while let Ok(first) = entries.recv() {
        for entry in std::iter::once(first).chain(entries.try_iter()) {
            match entry {
                // After a hangup the terminal is gone, and there is nowhere to report that.
                Entry::Line(line) => _ = io::stderr().write_all(&line),
                Entry::Flush(done) => _ = done.send(()),
            }
        }
        if let dropped @ 1.. = dropped_lines() - reported {
            reported += dropped;
            tracing::warn!("{dropped} log lines were dropped, because standard error was too slow");
        }
    }
}
