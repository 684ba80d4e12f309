//! Sizes, times and counts as people type and read them.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::civil::DateTime;
use jiff::{Span, SpanRelativeTo, Timestamp, ZonedDateTime};

use crate::{Error, Result};

fn not_a(what: &str, text: &str) -> Error {
    Error::Invalid(format!("`{text}` is not {what}"))
}

/// Parses a size in bytes, such as `512`, `10kB` (powers of 1000) or `1.5GiB` (powers of 1024).
pub fn parse_size(text: &str) -> Result<u64> {
    let size = text.parse::<ByteSize>().ok().map(|size| size.0);
    let size = size.filter(|bytes| i64::try_from(*bytes).is_ok());
    size.ok_or_else(|| not_a("a size such as 512, 10MB or 1GiB", text))
}

/// Parses a rate in bytes a second: a size, with or without `/s`.
pub fn parse_byte_rate(text: &str) -> Result<u64> {
    parse_size(text.strip_suffix("/s").unwrap_or(text))
}

/// Parses a count, such as `2000`, `2_000`, `2k` or `1.5M`.
pub fn parse_count(text: &str) -> Result<u64> {
    let plain = text.to_lowercase().replace('_', "");
    let scaled = |(suffix, scale)| Some(plain.strip_suffix(suffix)?.parse::<f64>().ok()? * scale);
    let number = [("k", 1e3), ("m", 1e6), ("", 1.0)].into_iter().find_map(scaled);
    let whole = number.filter(|it| (0.0..1e15).contains(it) && (it - it.round()).abs() < 1e-6);
    let count = plain.parse().ok().or(whole.map(|it| it.round() as u64));
    count.ok_or_else(|| not_a("a count such as 500, 2k or 1.5M", text))
}

/// Parses a duration, such as `0`, `500ms`, `90s`, `1h30m`, `7d` or `2w`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let span = text.parse::<Span>();
    let length = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let length = length.and_then(Duration::try_from);
    length.map_err(|_| not_a("a length of time such as 500ms, 30s, 1h30m or 7d", text))
}

/// Parses a time into Unix milliseconds. The text is that number itself, a duration before `now`,
/// or a date with an optional time of day. A date without an offset is in the time zone of `now`.
pub fn parse_time(text: &str, now: &ZonedDateTime) -> Result<i64> {
    if let Ok(ms @ 0..) = text.parse() {
        // A shorter number is more likely to be seconds, or a duration that lacks its unit.
        let what = "a time: a bare number is milliseconds since 1970, and has 12 digits or more";
        return if ms == 0 || text.len() >= 12 { Ok(ms) } else { Err(not_a(what, text)) };
    }
    let ago = parse_duration(text).ok().and_then(|ago| now.timestamp().checked_sub(ago).ok());
    let local = || text.parse::<DateTime>().ok()?.to_zoned_datetime(now.time_zone().clone()).ok();
    let time = ago.or(text.parse().ok()).or_else(|| Some(local()?.timestamp()));
    let what = "a time such as 2h (ago), 2025-01-31, 2025-01-31T08:00 or 2025-01-31T08:00Z";
    time.map(Timestamp::as_millisecond).ok_or_else(|| not_a(what, text))
}

/// Converts a setting's value to the form that brokers take. Settings in milliseconds or bytes may
/// be typed with units.
pub fn setting_value(key: &str, value: &str) -> Result<String> {
    if value.parse::<i64>().is_ok() {
        return Ok(value.into());
    }
    Ok(match key.rsplit('.').next() {
        Some("ms") => parse_duration(value)?.as_millis().to_string(),
        Some("bytes") => parse_size(value)?.to_string(),
        _ if key.ends_with(".throttled.rate") => parse_byte_rate(value)?.to_string(),
        _ => value.into(),
    })
}

/// A count with its noun, as in "1 replica" and "3 replicas".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn show_size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// Formats a duration in its two largest units, such as `1d 4h`.
pub fn show_duration(length: Duration) -> String {
    const UNITS: [(&str, u128); 5] =
        [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    let mut rest = length.as_millis();
    let units = UNITS.iter().skip_while(|(_, ms)| length.as_millis() < *ms).take(2);
    let parts = units.filter_map(|(unit, ms)| {
        let count = rest / ms;
        rest %= ms;
        (count > 0).then(|| format!("{count}{unit}"))
    });
    parts.reduce(|left, right| format!("{left} {right}")).unwrap_or("0s".into())
}

/// A setting's value with its unit, if it counts milliseconds or bytes and sets a real limit.
pub fn show_setting(key: &str, value: &str) -> Option<String> {
    let number = value.parse().ok().filter(|number| (1000..i64::MAX as u64).contains(number))?;
    match key.rsplit('.').next()? {
        "ms" => Some(show_duration(Duration::from_millis(number))),
        "bytes" => Some(show_size(number)),
        _ if key.ends_with(".throttled.rate") => Some(show_size(number) + "/s"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::{TimeZone, offset};

    use super::*;

    #[test]
    fn settings_take_units_only_where_their_name_gives_one() {
        for (key, typed, meant) in [
            ("retention.ms", "7d", Some("604800000")),
            ("retention.ms", "1h30m", Some("5400000")),
            ("retention.ms", "2w", Some("1209600000")),
            ("retention.ms", "250ms", Some("250")),
            ("retention.ms", "-1", Some("-1")),
            ("retention.ms", "-1h", None),
            ("retention.ms", "1GiB", None),
            ("retention.ms", "1 month", None),
            ("retention.bytes", "1GiB", Some("1073741824")),
            ("retention.bytes", "1.5kib", Some("1536")),
            ("retention.bytes", "10MB", Some("10000000")),
            ("retention.bytes", "99999999PiB", None),
            ("retention.bytes", "7d", None),
            ("retention.bytes", "", None),
            ("leader.replication.throttled.rate", "50MB/s", Some("50000000")),
            ("cleanup.policy", "compact,delete", Some("compact,delete")),
        ] {
            assert_eq!(setting_value(key, typed).ok().as_deref(), meant, "{key}={typed}");
        }
    }

    #[test]
    fn a_count_is_whole_and_may_be_scaled() {
        for (typed, meant) in [
            ("0", Some(0)),
            ("20_000", Some(20_000)),
            ("1.1k", Some(1100)),
            ("2M", Some(2_000_000)),
            ("18446744073709551615", Some(u64::MAX)),
            ("18446744073709551616", None),
            ("1.5", None),
            ("-1", None),
            ("nan", None),
            ("k", None),
        ] {
            assert_eq!(parse_count(typed).ok(), meant, "{typed}");
        }
    }

    #[test]
    fn a_time_is_a_distance_a_date_or_milliseconds() {
        const NOON: i64 = 1_738_324_800_000;
        let now = Timestamp::from_millisecond(NOON)
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(offset(2)));
        for (typed, meant) in [
            ("90m", Some(NOON - 5_400_000)),
            ("2025-01-31T12:00Z", Some(NOON)),
            ("2025-01-31T07:00:00.250-05:00", Some(NOON + 250)),
            ("2025-01-31 14:00", Some(NOON)),
            ("2025-01-31", Some(NOON - 14 * 3_600_000)),
            ("1738324800000", Some(NOON)),
            ("1738324800", None),
            ("2025-02-30", None),
            ("yesterday", None),
        ] {
            assert_eq!(parse_time(typed, &now).ok(), meant, "{typed}");
        }
    }

    #[test]
    fn a_length_of_time_shows_its_two_largest_units() {
        for (ms, shown) in
            [(0, "0s"), (1500, "1s 500ms"), (604_800_000, "7d"), (3_725_000, "1h 2m")]
        {
            assert_eq!(show_duration(Duration::from_millis(ms)), shown);
        }
    }
}
