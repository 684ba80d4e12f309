//! Checks the kernel's limits on socket buffers and the listen backlog against the node's settings.

use anyhow::{Context, Result};
use penstock_client::units::show_size;
use penstock_host::Root;

use super::{Check, Host};
use crate::report::Severity::{Advice, Warning};
use crate::report::{Change, CheckResults};

const RECEIVE_CAP: &str = "/proc/sys/net/core/rmem_max";
const SEND_CAP: &str = "/proc/sys/net/core/wmem_max";
const RECEIVE_RANGE: &str = "/proc/sys/net/ipv4/tcp_rmem";
const SEND_RANGE: &str = "/proc/sys/net/ipv4/tcp_wmem";
const BACKLOG_CAP: &str = "/proc/sys/net/core/somaxconn";
const LEAST_BUFFER_BYTES: u64 = 4 << 20;
const AMPLE_BUFFER_BYTES: u64 = 16 << 20;

pub const BUFFERS: Check = Check {
    id: "socket-buffers",
    why: "A connection moves at most one buffer in each round trip, and the kernel caps buffers \
          without a word.",
    tunes: &[RECEIVE_CAP, SEND_CAP, RECEIVE_RANGE, SEND_RANGE],
    run: buffers,
};

fn buffers(host: &Host, results: &mut CheckResults) -> Result<()> {
    for (way, asked, cap, range) in [
        ("receive", host.config.socket_receive_buffer_bytes, RECEIVE_CAP, RECEIVE_RANGE),
        ("send", host.config.socket_send_buffer_bytes, SEND_CAP, SEND_RANGE),
    ] {
        results.part(|results| match asked {
            Some(bytes) => {
                let setting = format!("socket.{way}.buffer.bytes");
                within_cap(&host.root, results, &setting, bytes as u64, cap)
            }
            None => room_to_grow(&host.root, results, way, range),
        });
    }
    Ok(())
}

/// Checks an autotuned buffer, which can grow to the last of the file's three numbers.
fn room_to_grow(root: &Root, results: &mut CheckResults, way: &str, path: &str) -> Result<()> {
    let range = root.value(path)?;
    let split = range.rsplit_once(' ').and_then(|(rest, most)| Some((rest, most.parse().ok()?)));
    let (rest, most) = split.with_context(|| format!("{path} does not hold three sizes"))?;
    let found = format!("{way} buffers grow to {}", show_size(most));
    let change = Change::new(path, &range, format!("{rest} {AMPLE_BUFFER_BYTES}"));
    results.tune_or_pass(Advice, found, (most < LEAST_BUFFER_BYTES).then_some(change));
    Ok(())
}

pub const BACKLOG: Check = Check {
    id: "listen-backlog",
    why: "Clients reconnect all at once after a failover. Those that overflow the backlog try \
          again only after a second or more.",
    tunes: &[BACKLOG_CAP],
    run: backlog,
};

fn backlog(host: &Host, results: &mut CheckResults) -> Result<()> {
    // The default asks for all that the kernel allows, so the kernel's own default will do.
    let (name, asked) = match host.config.socket_listen_backlog {
        65535 => ("the advised backlog", 4096),
        asked => ("socket.listen.backlog.size", asked.unsigned_abs().into()),
    };
    within_cap(&host.root, results, name, asked, BACKLOG_CAP)
}

fn within_cap(
    root: &Root,
    results: &mut CheckResults,
    setting: &str,
    asked: u64,
    path: &str,
) -> Result<()> {
    let cap: u64 = root.number(path)?;
    let found = format!("{setting} is {asked}, and the kernel allows {cap}");
    results.tune_or_pass(Warning, found, (asked > cap).then(|| Change::new(path, cap, asked)));
    Ok(())
}
