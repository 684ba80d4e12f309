//! The settings in force for a single group: its own, within this broker's bounds, or else the
//! broker's defaults.

use std::ops::RangeInclusive;

use penstock_core::{ApiError, ErrorCode, Millis};

use super::Overrides;
use super::group_table::{
    BOUNDS, ISOLATION_LEVEL, OFFSET_RESET, OffsetReset, RENEW, SESSIONS, SETTINGS,
};
use super::setting::{Conflict, Values};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupSettings {
    pub consumer_session_timeout_ms: Millis,
    pub consumer_heartbeat_interval_ms: Millis,
    pub share: ShareSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareSettings {
    pub session_timeout_ms: Millis,
    pub heartbeat_interval_ms: Millis,
    pub record_lock_duration_ms: Millis,
    pub delivery_count_limit: i16,
    pub max_record_locks: usize,
    pub read_committed: bool,
    pub offset_reset: OffsetReset,
    pub allows_renew: bool,
}

/// A value for each numeric setting, in the order of the table.
type Numbers = [u64; BOUNDS.len()];

/// A broker's defaults and bounds for the settings of single groups.
#[derive(Clone, Debug)]
pub struct GroupDefaults {
    numbers: Numbers,
    bounds: [RangeInclusive<u64>; BOUNDS.len()],
}

impl GroupDefaults {
    /// A bound that `set` lacks widens to include the default, so that a file needs only the default.
    pub(super) fn read(values: &impl Values, set: &Overrides) -> Result<Self, Conflict> {
        let name = |at: usize| SETTINGS[at].synonyms[0].0;
        let numbers: Numbers = std::array::from_fn(|at| values.get(name(at)));
        let conflict = |at: usize, relation: &str, other: &str, limit: u64| {
            let (name, value) = (name(at), numbers[at]);
            Err((name, format!("{name} cannot be {value}: it must be {relation} {other}, {limit}")))
        };
        let mut bounds = numbers.map(|default| default..=default);
        for (at, [min_name, max_name]) in BOUNDS.into_iter().enumerate() {
            let (min, max, default) = (values.get(min_name), values.get(max_name), numbers[at]);
            if default < min && set.contains_key(min_name) {
                return conflict(at, "at least", min_name, min);
            }
            if default > max && set.contains_key(max_name) {
                return conflict(at, "at most", max_name, max);
            }
            bounds[at] = default.min(min)..=default.max(max);
        }
        match SESSIONS.into_iter().find(|[session, beat]| numbers[*beat] > numbers[*session]) {
            Some([session, beat]) => conflict(beat, "at most", name(session), numbers[session]),
            None => Ok(Self { numbers, bounds }),
        }
    }

    /// A group's own values, moved into the bounds, which may have changed since they were set.
    fn bounded(&self, overrides: &Overrides) -> Numbers {
        std::array::from_fn(|at| match own_number(overrides, at) {
            Some(own) => own.clamp(*self.bounds[at].start(), *self.bounds[at].end()),
            None => self.numbers[at],
        })
    }

    pub(super) fn numbers_in_force(&self, overrides: &Overrides) -> Numbers {
        let mut numbers = self.bounded(overrides);
        for [session, beat] in SESSIONS {
            // Another broker's defaults allowed this pair, under which every session would expire.
            if numbers[beat] > numbers[session] {
                numbers[beat] = numbers[session].div_ceil(2);
            }
        }
        numbers
    }

    pub(super) fn in_force(&self, overrides: &Overrides) -> GroupSettings {
        let [
            consumer_session_ms,
            consumer_beat_ms,
            session_ms,
            beat_ms,
            lock_ms,
            deliveries,
            locks,
        ] = self.numbers_in_force(overrides);
        let text = |name: &str| overrides.get(name).map_or("", |value| value.trim());
        GroupSettings {
            consumer_session_timeout_ms: consumer_session_ms,
            consumer_heartbeat_interval_ms: consumer_beat_ms,
            share: ShareSettings {
                session_timeout_ms: session_ms,
                heartbeat_interval_ms: beat_ms,
                record_lock_duration_ms: lock_ms,
                delivery_count_limit: deliveries as i16,
                max_record_locks: locks as usize,
                read_committed: text(ISOLATION_LEVEL) == "read_committed",
                offset_reset: OffsetReset::parse(text(OFFSET_RESET)).unwrap_or_default(),
                allows_renew: !text(RENEW).eq_ignore_ascii_case("false"),
            },
        }
    }

    /// Checks the values that differ between a group's settings `before` and `after` a change.
    pub fn check_change(&self, before: &Overrides, after: &Overrides) -> Result<(), ApiError> {
        let has_changed = |at: usize| own_number(before, at) != own_number(after, at);
        let refuse = |at: usize, value: u64, relation: &str, other: &str, limit: u64| {
            Err(ErrorCode::InvalidConfig.because(format!(
                "{} cannot be {value}: it must be {relation} {other}, {limit}",
                SETTINGS[at].name
            )))
        };
        for (at, bounds) in self.bounds.iter().enumerate().filter(|(at, _)| has_changed(*at)) {
            let ([min_name, max_name], min, max) = (BOUNDS[at], *bounds.start(), *bounds.end());
            match own_number(after, at) {
                Some(own) if own < min => return refuse(at, own, "at least", min_name, min),
                Some(own) if own > max => return refuse(at, own, "at most", max_name, max),
                _ => {}
            }
        }
        let numbers = self.bounded(after);
        for [session, beat] in SESSIONS {
            if (has_changed(session) || has_changed(beat)) && numbers[beat] >= numbers[session] {
                let other = SETTINGS[session].name;
                return refuse(beat, numbers[beat], "less than", other, numbers[session]);
            }
        }
        Ok(())
    }
}

fn own_number(overrides: &Overrides, at: usize) -> Option<u64> {
    overrides.get(SETTINGS[at].name)?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeConfig;

    fn defaults(pairs: &[(&str, &str)]) -> GroupDefaults {
        NodeConfig::from_pairs(pairs).unwrap().groups.defaults
    }

    fn overrides(pairs: &[(&str, &str)]) -> Overrides {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    #[test]
    fn each_setting_of_a_group_reaches_its_own_field() {
        let own = overrides(&[
            ("consumer.session.timeout.ms", "46000"),
            ("consumer.heartbeat.interval.ms", "6000"),
            ("share.session.timeout.ms", "47000"),
            ("share.heartbeat.interval.ms", " 7000 "),
            ("share.record.lock.duration.ms", "20000"),
            ("share.delivery.count.limit", "3"),
            ("share.partition.max.record.locks", "300"),
            ("share.auto.offset.reset", "by_duration:PT1M"),
            ("share.isolation.level", "read_committed"),
            ("share.renew.acknowledge.enable", "False"),
        ]);
        assert_eq!(own.len(), SETTINGS.len());
        let share = ShareSettings {
            session_timeout_ms: 47_000,
            heartbeat_interval_ms: 7000,
            record_lock_duration_ms: 20_000,
            delivery_count_limit: 3,
            max_record_locks: 300,
            read_committed: true,
            offset_reset: OffsetReset::ByDuration(60_000),
            allows_renew: false,
        };
        let expected = GroupSettings {
            consumer_session_timeout_ms: 46_000,
            consumer_heartbeat_interval_ms: 6000,
            share,
        };
        assert_eq!(defaults(&[]).in_force(&own), expected);
    }

    #[test]
    fn the_table_has_the_defaults_that_a_broker_has() {
        let listed = SETTINGS.iter().map(|it| (it.name.into(), it.default.unwrap().into()));
        let broker = defaults(&[]);
        assert_eq!(broker.in_force(&listed.collect()), broker.in_force(&Overrides::new()));
    }

    #[test]
    fn a_stored_value_outside_this_brokers_bounds_is_moved_into_them() {
        let own = overrides(&[("share.delivery.count.limit", "20")]);
        assert_eq!(defaults(&[]).in_force(&own).share.delivery_count_limit, 10);
        assert!(defaults(&[]).check_change(&Overrides::new(), &own).is_err());
        assert_eq!(defaults(&[]).check_change(&own, &own), Ok(()));
    }

    #[test]
    fn only_a_bound_that_is_set_refuses_the_brokers_default() {
        let short = ("group.consumer.session.timeout.ms", "6000");
        assert_eq!(defaults(&[short]).bounds[0], 6000..=60_000);
        let bound = ("group.consumer.min.session.timeout.ms", "7000");
        let error = NodeConfig::from_pairs(&[short, bound]).unwrap_err().to_string();
        assert!(error.contains("at least group.consumer.min.session.timeout.ms, 7000"), "{error}");
    }
}
