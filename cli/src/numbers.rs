//! Parses flag values that are counts, durations or rates.

use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result};
use penstock_client::units::{parse_byte_rate, parse_count, parse_duration};

/// Parses any count that fits in `T`.
pub fn count<T: TryFrom<u64>>(text: &str) -> Result<T> {
    T::try_from(parse_count(text)?).ok().context("it is too large")
}

pub fn count_in<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T> + Clone
where
    T: TryFrom<u64> + PartialOrd + Display + Clone,
{
    move |text| {
        let count = T::try_from(parse_count(text)?).ok().filter(|count| range.contains(count));
        count.with_context(|| format!("it must be from {} to {}", range.start(), range.end()))
    }
}

/// Parses a count that may be negative.
pub fn signed_count(text: &str) -> Result<i64> {
    text.strip_prefix('-').map_or_else(|| count(text), |rest| count(rest).map(|it: i64| -it))
}

/// Parses a duration. A bare number is multiplied by `unit` seconds.
fn duration(text: &str, unit: f64) -> Result<Duration> {
    match text.parse::<f64>() {
        Ok(count) => Duration::try_from_secs_f64(count * unit).context("it is out of range"),
        Err(_) => Ok(parse_duration(text)?),
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    duration(text, 1.0)
}

pub fn millis(text: &str) -> Result<Duration> {
    duration(text, 1e-3)
}

pub fn parse_throttle(text: &str) -> Result<NonZeroU64> {
    NonZeroU64::new(parse_byte_rate(text)?).context("a throttle must be above 0")
}
