//! The values of `penstock bench`'s flags, as people type them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::Time;
use jiff::{Timestamp, ZonedDateTime};
use penstock_bench::{Acks, GroupProtocol};
use penstock_client::units::{parse_count, parse_size, parse_time, setting_value};
use penstock_core::Codec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Unlimited,
    Records(u64),
    Bytes(u64),
}

#[derive(Clone, Debug)]
pub struct Sweep {
    pub flag: String,
    pub values: Vec<String>,
}

pub fn rate(text: &str) -> Result<Rate> {
    let text = text.to_lowercase().replace('_', "");
    let text = text.strip_suffix("/s").unwrap_or(&text);
    if text == "max" {
        return Ok(Rate::Unlimited);
    } else if text.ends_with('b') {
        return Ok(Rate::Bytes(parse_size(text)?));
    }
    let records = parse_count(text).ok().filter(|records| *records > 0);
    let records = records.context("it must be max, a whole number such as 50k, or as 100MiB/s")?;
    Ok(Rate::Records(records))
}

pub fn size(text: &str) -> Result<usize> {
    Ok(parse_size(text)?.try_into()?)
}

pub fn share(text: &str) -> Result<f64> {
    let percent = text.strip_suffix('%').map(|it| it.parse().map(|it: f64| it / 100.0));
    let share = percent.unwrap_or_else(|| text.parse()).ok().filter(|it| (0.0..=1.0).contains(it));
    share.context("it must be from 0 to 1, or from 0% to 100%")
}

pub fn acks(text: &str) -> Result<Acks> {
    Ok(match text.to_lowercase().as_str() {
        "0" => Acks::None,
        "1" => Acks::Leader,
        "all" | "-1" => Acks::All,
        _ => bail!("it must be 0, 1 or all"),
    })
}

pub fn group_protocol(text: &str) -> Result<GroupProtocol> {
    Ok(match text.to_lowercase().as_str() {
        "classic" => GroupProtocol::Classic,
        "consumer" => GroupProtocol::Consumer,
        "share" => GroupProtocol::Share,
        _ => bail!("it must be classic, consumer or share"),
    })
}

pub fn codec(text: &str) -> Result<Codec> {
    let found =
        Codec::ALL.into_iter().find(|codec| format!("{codec:?}").eq_ignore_ascii_case(text));
    found.context("it must be none, gzip, snappy, lz4 or zstd")
}

pub fn setting(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("it must be KEY=VALUE")?;
    Ok((key.trim().into(), setting_value(key.trim(), value.trim())?))
}

pub fn sweep(text: &str) -> Result<Sweep> {
    let (flag, values) = text.rsplit_once('=').context("it must be FLAG=A,B,C")?;
    let values: Vec<String> = values.split(',').map(|value| value.trim().into()).collect();
    ensure!(values.len() > 1, "it needs two values or more, separated by commas");
    // A flag that takes KEY=VALUE is swept as in topic-config=flush.messages=1,100.
    let (flag, key) =
        flag.split_once('=').map_or((flag, String::new()), |(a, b)| (a, format!("{b}=")));
    let flag = flag.trim_start_matches('-').replace('_', "-");
    Ok(Sweep { flag, values: values.iter().map(|value| format!("{key}{value}")).collect() })
}

pub fn future_time(text: &str) -> Result<SystemTime> {
    let now = ZonedDateTime::now();
    let today = || {
        let time = text.parse::<Time>().ok().filter(|_| text.as_bytes().get(2) == Some(&b':'))?;
        Some(now.with().time(time).build().ok()?.timestamp().as_millisecond())
    };
    let unix_seconds = text.parse::<i64>().ok().filter(|_| text.len() == 10).map(|it| it * 1000);
    let unix_ms = unix_seconds.or_else(today).or_else(|| parse_time(text, &now).ok());
    let unix_ms =
        unix_ms.context("it must be as 14:30:00, 2030-01-31T14:30:00Z or `date +%s` gives")?;
    ensure!(unix_ms > now.timestamp().as_millisecond(), "that time has passed");
    Timestamp::from_millisecond(unix_ms).context("it is out of range")?;
    Ok(UNIX_EPOCH + Duration::from_millis(unix_ms.cast_unsigned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_counts_records_unless_it_names_bytes() {
        for (typed, meant) in [
            ("max", Some(Rate::Unlimited)),
            ("50000", Some(Rate::Records(50_000))),
            ("1.1k", Some(Rate::Records(1100))),
            ("2M/s", Some(Rate::Records(2_000_000))),
            ("1.5MiB/s", Some(Rate::Bytes(3 << 19))),
            ("0", None),
            ("1.5", None),
            ("inf", None),
            ("fast", None),
        ] {
            assert_eq!(rate(typed).ok(), meant, "{typed}");
        }
    }
}
