//! The settings of a single group, with the broker settings that give their defaults and bounds.

use jiff::SpanRelativeTo;
use jiff::fmt::temporal::SpanParser;
use penstock_core::Millis;

use super::setting::Effect::Supported;
use super::setting::Kind::{self, Bool, CustomText, Int, OneOf};
use super::setting::{INT, Setting, row};

pub(super) const OFFSET_RESET: &str = "share.auto.offset.reset";
pub(super) const ISOLATION_LEVEL: &str = "share.isolation.level";
pub(super) const RENEW: &str = "share.renew.acknowledge.enable";

const RESETS: Kind = CustomText(
    "latest, earliest, or by_duration: with an ISO 8601 duration in days or less, such as by_duration:P1DT2H",
    |text| OffsetReset::parse(text).is_some(),
);

/// The numeric settings come first, in the order of `BOUNDS`.
#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "consumer.session.timeout.ms", Int(1, INT), "45000",
        "The session timeout of a member on the consumer protocol.")
        .broker(&[("group.consumer.session.timeout.ms", 1)]),
    row(Supported, "consumer.heartbeat.interval.ms", Int(1, INT), "5000",
        "The heartbeat interval of a member on the consumer protocol.")
        .broker(&[("group.consumer.heartbeat.interval.ms", 1)]),
    row(Supported, "share.session.timeout.ms", Int(1, INT), "45000",
        "The session timeout of a share group's member.")
        .broker(&[("group.share.session.timeout.ms", 1)]),
    row(Supported, "share.heartbeat.interval.ms", Int(1, INT), "5000",
        "The heartbeat interval of a share group's member.")
        .broker(&[("group.share.heartbeat.interval.ms", 1)]),
    row(Supported, "share.record.lock.duration.ms", Int(1000, INT), "30000",
        "How long a member holds a record before another member may get it.")
        .broker(&[("group.share.record.lock.duration.ms", 1)]),
    row(Supported, "share.delivery.count.limit", Int(2, INT), "5",
        "The most times that a record is delivered.")
        .broker(&[("group.share.delivery.count.limit", 1)]),
    row(Supported, "share.partition.max.record.locks", Int(100, INT), "2000",
        "The most records of one partition that are in flight.")
        .broker(&[("group.share.partition.max.record.locks", 1)]),
    row(Supported, OFFSET_RESET, RESETS, "latest",
        "Where a share group starts in a partition that it has not read."),
    row(Supported, ISOLATION_LEVEL, OneOf(&["read_uncommitted", "read_committed"]), "read_uncommitted",
        "Whether a share group gets the records of open and aborted transactions."),
    row(Supported, RENEW, Bool, "true", "Whether a member may renew its lock on a record."),
];

/// The broker settings that give each numeric setting's minimum and maximum.
pub(super) const BOUNDS: [[&str; 2]; 7] = [
    ["group.consumer.min.session.timeout.ms", "group.consumer.max.session.timeout.ms"],
    ["group.consumer.min.heartbeat.interval.ms", "group.consumer.max.heartbeat.interval.ms"],
    ["group.share.min.session.timeout.ms", "group.share.max.session.timeout.ms"],
    ["group.share.min.heartbeat.interval.ms", "group.share.max.heartbeat.interval.ms"],
    ["group.share.min.record.lock.duration.ms", "group.share.max.record.lock.duration.ms"],
    ["group.share.min.delivery.count.limit", "group.share.max.delivery.count.limit"],
    ["group.share.min.partition.max.record.locks", "group.share.max.partition.max.record.locks"],
];

/// The indexes of each session timeout and its heartbeat interval.
pub(super) const SESSIONS: [[usize; 2]; 2] = [[0, 1], [2, 3]];

/// A value of `share.auto.offset.reset`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OffsetReset {
    #[default]
    Latest,
    Earliest,
    /// The first record that is at most this old.
    ByDuration(Millis),
}

impl OffsetReset {
    pub(super) fn parse(text: &str) -> Option<Self> {
        match text {
            "latest" => Some(Self::Latest),
            "earliest" => Some(Self::Earliest),
            _ => {
                let span = SpanParser::new().parse_span(text.strip_prefix("by_duration:")?).ok()?;
                let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
                duration.as_millis().try_into().ok().map(Self::ByDuration)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_iso_8601_and_neither_negative_nor_in_months() {
        let parsed = |text: &str| OffsetReset::parse(&format!("by_duration:{text}"));
        for (text, ms) in [("PT0S", 0), ("pt1.5s", 1500), ("P2DT3H4M", 183_840_000)] {
            assert_eq!(parsed(text), Some(OffsetReset::ByDuration(ms)), "{text}");
        }
        for text in ["", "P", "1h", "-PT1H", "P1M", "P1Y", "PT99999999999999999999H"] {
            assert_eq!(parsed(text), None, "{text}");
        }
    }
}
