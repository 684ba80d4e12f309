//! The audit log: logins, denials and changes, as JSON lines.
//!
//! Any thread records an event by adding a line to a buffer, and one thread writes the buffers to
//! files. Changes have a buffer and files of their own, so that no flood of logins or denials can
//! crowd them out.

mod files;
mod limiter;

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use penstock_core::NodeId;
use serde::Serialize;

use files::RotatingFile;
use limiter::Limiter;

const FORMAT_VERSION: u32 = 1;
/// The limit on each text in a line, since clients choose most of them.
const MAX_TEXT_BYTES: usize = 2000;
/// The most that waits for the disk, for each of the two files.
const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// How long repeats of one login, denial or failed change are counted before that count is written.
const WINDOW: Duration = Duration::from_secs(10);
/// How long a process that is about to exit waits for its last lines to be written.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Login,
    Denial,
    Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Success,
    Failure,
    /// The change was asked for, and timed out or lost its client before it was answered.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Event {
    #[serde(rename = "event")]
    pub kind: Kind,
    pub outcome: Outcome,
    /// For a failed login, whom the client claimed to be, if anyone.
    pub principal: Option<String>,
    pub address: IpAddr,
    /// A login's mechanism, a denied operation, or the kind of a change.
    pub action: String,
    /// A login's listener, or what was denied or changed.
    pub resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Event {
    /// A login as this principal, or a failed one with the claimed user and the cause.
    pub fn login(
        listener: &str,
        mechanism: &str,
        address: IpAddr,
        outcome: Result<&str, (Option<&str>, &str)>,
    ) -> Self {
        let (outcome, principal, error) = match outcome {
            Ok(principal) => (Outcome::Success, Some(principal.into()), None),
            Err((user, cause)) => {
                (Outcome::Failure, user.map(|it| format!("User:{it}")), Some(cause.into()))
            }
        };
        let (action, resource) = (mechanism.into(), format!("Listener:{listener}"));
        Self {
            kind: Kind::Login,
            outcome,
            principal,
            address,
            action,
            resource,
            detail: None,
            error,
        }
    }

    pub fn denial(principal: &str, address: IpAddr, action: String, resource: String) -> Self {
        let (kind, outcome, principal) = (Kind::Denial, Outcome::Failure, Some(principal.into()));
        Self { kind, outcome, principal, address, action, resource, detail: None, error: None }
    }

    /// The index of the event's buffer and file.
    fn file(&self) -> usize {
        usize::from(self.kind == Kind::Change)
    }

    /// A client may retry a refused change without end, which must not displace those that were made.
    fn is_limited(&self) -> bool {
        self.kind != Kind::Change || self.outcome == Outcome::Failure
    }

    fn bounded(mut self) -> Self {
        let optional =
            [&mut self.principal, &mut self.detail, &mut self.error].into_iter().flatten();
        for text in optional.chain([&mut self.action, &mut self.resource]) {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        Self { address: self.address.to_canonical(), ..self }
    }
}

#[derive(Serialize)]
struct Line<T> {
    time: String,
    version: u32,
    node: NodeId,
    #[serde(flatten)]
    content: T,
    /// How many events the line stands for.
    count: u64,
}

#[derive(Debug)]
pub struct AuditLog {
    state: Mutex<State>,
    /// Wakes the writer when there are lines, and [`AuditLog::close`] when they are written.
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    node: NodeId,
    limiter: Limiter,
    /// The lines of logins and denials, and the lines of changes.
    buffers: [Buffer; 2],
    dropped: u64,
    is_closing: bool,
    has_closed: bool,
}

#[derive(Debug, Default)]
struct Buffer {
    lines: Vec<u8>,
    /// The events in `lines`.
    events: u64,
    /// The events that were dropped since a line last said so.
    dropped: u64,
    /// The events that the `dropped` lines in `lines` stand for.
    reported: u64,
}

impl State {
    fn push(&mut self, file: usize, content: &impl Serialize, count: u64) {
        if self.buffers[file].lines.len() >= MAX_BUFFERED_BYTES {
            return self.drop_events(file, count);
        }
        self.buffers[file].events += count;
        self.add_line(file, content, count);
    }

    fn add_line(&mut self, file: usize, content: &impl Serialize, count: u64) {
        let buffer = &mut self.buffers[file];
        let (time, node) = (format!("{:.3}", jiff::Timestamp::now()), self.node);
        let line = Line { time, version: FORMAT_VERSION, node, content, count };
        serde_json::to_writer(&mut buffer.lines, &line).expect("a line has only texts and numbers");
        buffer.lines.push(b'\n');
    }

    fn drop_events(&mut self, file: usize, count: u64) {
        self.buffers[file].dropped += count;
        self.dropped += count;
    }

    /// Writes the counts of repeated and of dropped events.
    fn end_window(&mut self) {
        for (event, count) in self.limiter.take_repeats() {
            self.push(event.file(), &event, count);
        }
        for file in 0..self.buffers.len() {
            let Buffer { lines, dropped, reported, .. } = &mut self.buffers[file];
            if *dropped > 0 && lines.len() < MAX_BUFFERED_BYTES {
                let count = std::mem::take(dropped);
                *reported += count;
                self.add_line(file, &serde_json::json!({ "event": "dropped" }), count);
            }
        }
    }
}

impl AuditLog {
    /// A log that holds its events in memory until [`start`](Self::start).
    pub fn new(node: NodeId) -> Arc<Self> {
        let (limiter, buffers, dropped, is_closing, has_closed) = Default::default();
        let state = Mutex::new(State { node, limiter, buffers, dropped, is_closing, has_closed });
        Arc::new(Self { state, changed: Condvar::new() })
    }

    /// Opens the files in `dir`, which together take at most `max_bytes`, and starts their writer.
    pub fn start(self: &Arc<Self>, dir: &Path, max_bytes: u64) -> io::Result<()> {
        let open = |name| RotatingFile::open(dir, name, max_bytes / 2);
        let files = [open("access")?, open("changes")?];
        let writer = self.clone();
        std::thread::Builder::new().name("audit".into()).spawn(move || writer.write(files))?;
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// Records an event. This never waits for the disk.
    pub fn record(&self, event: Event) {
        let (event, mut state) = (event.bounded(), self.state());
        let file = event.file();
        let is_new = if event.is_limited() { state.limiter.admit(&event) } else { Some(true) };
        match is_new {
            Some(true) => state.push(file, &event, 1),
            Some(false) => return,
            None => return state.drop_events(file, 1),
        }
        drop(state);
        self.changed.notify_all();
    }

    /// How many events are in no file, because of a flood or a failing disk.
    pub fn dropped(&self) -> u64 {
        self.state().dropped
    }

    /// Writes what has been recorded, before the process exits.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closing = true;
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, CLOSE_TIMEOUT, |state| !state.has_closed));
    }

    fn write(&self, mut files: [RotatingFile; 2]) {
        let mut window_end = Instant::now() + WINDOW;
        loop {
            let is_idle =
                |it: &mut State| !it.is_closing && it.buffers.iter().all(|it| it.lines.is_empty());
            let timeout = window_end.saturating_duration_since(Instant::now());
            let waited = self.changed.wait_timeout_while(self.state(), timeout, is_idle);
            let mut state = waited.expect("a panic ends the process").0;
            let is_last = state.is_closing;
            if is_last || Instant::now() >= window_end {
                window_end = Instant::now() + WINDOW;
                state.end_window();
            }
            let taken = state.buffers.each_mut().map(|it| {
                std::mem::replace(it, Buffer { dropped: it.dropped, ..Buffer::default() })
            });
            drop(state);
            for (file, Buffer { lines, events, reported, .. }) in
                taken.into_iter().enumerate().rev()
            {
                if !lines.is_empty() && !files[file].append(&lines, file == 1) {
                    let mut state = self.state();
                    state.drop_events(file, events);
                    state.buffers[file].dropped += reported;
                }
            }
            if is_last {
                self.state().has_closed = true;
                return self.changed.notify_all();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_the_disk_refuses_is_counted_once() {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog::new(NodeId(1));
        log.start(dir.path(), 1 << 20).unwrap();
        dir.close().unwrap();
        log.record(Event::login("L", "PLAIN", [127, 0, 0, 1].into(), Ok("User:a")));
        while log.dropped() == 0 {
            std::thread::yield_now();
        }
        // Closing writes the `dropped` line, which the disk refuses too.
        log.close();
        assert_eq!(log.dropped(), 1);
    }
}
