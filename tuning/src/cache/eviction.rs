//! A model of the order in which Linux evicts a node's logs from the page cache.
//!
//! Nothing is evicted until the free memory is used. A written page joins the kernel's inactive
//! list, and each byte written to any log then evicts that list's oldest byte. Reads move a page to
//! the active list: two readers always, and one reader often, depending on the kernel. The active
//! list may take a share of the cache, beyond which its oldest pages rejoin the inactive list. So
//! records that a group has already read can outlast those that it has yet to read.
//!
//! Times are in seconds from now, and negative in the past.

use std::ops::Range;

use penstock_host::memory::PageCache;

use super::ScannedLog;

/// Cached bytes are summed by age, in steps that each reach this many times further back.
const AGE_STEP: f64 = 1.1;
/// The oldest age that is told apart, and the furthest that a forecast looks: about 30 years.
const HORIZON_SECONDS: f64 = 1e9;
/// A cache that has evicted records counts as full while less than this share of it is free, since
/// proactive reclaim frees memory in bursts.
const FULL_SHARE: f64 = 0.4;
/// Estimates that reach this share of a figure count as equal to that figure.
const NEARLY: f64 = 0.8;
/// The share of a log's pages that one consumer activates where the page cache has large folios,
/// which take several reads each. On ext4 it has measured 75% to 90%.
const ONE_READER_SHARE: f64 = 0.8;

/// A consumer of one log.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reader {
    pub position: u64,
    pub bytes_per_second: f64,
}

/// Bytes or rates, for the data that at least no, one and two consumers have read.
type ByReads = [f64; 3];

/// Sums over the node's logs, for the part of each log that is at most `age` seconds old.
#[derive(Clone, Copy, Default)]
struct Newer {
    age: f64,
    cached: ByReads,
    /// How fast writers, foremost readers and second readers move through that part.
    rates: ByReads,
}

pub(super) struct Eviction {
    now_ms: i64,
    /// In order of age, from 0 to the horizon.
    newer: Vec<Newer>,
    /// The share of the bytes with one reader, and of those with two, that is on the active list.
    active_shares: [f64; 2],
    capacity: f64,
    active: f64,
    max_active: f64,
    /// The rate at which bytes are written, and at which they join the active list.
    write_rate: f64,
    activation_rate: f64,
    full_at: f64,
    /// Since when the active list has been at its share of a full cache, or 0 if it is not.
    deactivating_since: f64,
}

/// The most that the active list keeps of a full cache. The kernel's `inactive_is_low` allows it
/// the size of the inactive list times the square root of ten times the cache's gigabytes.
fn active_limit(capacity: u64) -> f64 {
    let ratio = (10 * (capacity >> 30)).isqrt().max(1) as f64;
    capacity as f64 * ratio / (ratio + 1.0)
}

/// The earliest time at which `has_happened` holds, to a thousandth.
fn first_time(has_happened: impl Fn(f64) -> bool) -> Option<f64> {
    let mut times = std::iter::successors(Some(1.0), |time| Some(time * 2.0));
    let mut after = times.find(|time| *time > HORIZON_SECONDS || has_happened(*time))?;
    if after > HORIZON_SECONDS {
        return None;
    }
    let mut before = (after / 2.0).floor();
    for _ in 0..10 {
        let middle = (before + after) / 2.0;
        *(if has_happened(middle) { &mut after } else { &mut before }) = middle;
    }
    Some(after)
}

/// The parts of a log that at least no, one and two consumers have read. A consumer may have started
/// anywhere, so each part reaches back only as far as the bytes that were sent can explain.
fn parts_by_reads(log: &ScannedLog, readers: &[Reader]) -> [Range<u64>; 3] {
    let (end, sent) = log.consumed.map_or((0, 0), |it| (log.position_of(it.offset), it.bytes));
    let second = readers.get(1).map_or(0, |reader| reader.position.min(end));
    let sent_again = sent.saturating_sub(end);
    [0..log.size, end.saturating_sub(sent)..end, second.saturating_sub(sent_again)..second]
}

/// Adds one log to the sums. `readers` are in order of position, furthest first.
fn add_log(newer: &mut [Newer], log: &ScannedLog, readers: &[Reader], now_ms: i64) {
    let parts = parts_by_reads(log, readers);
    let writer = Reader { position: log.size, bytes_per_second: log.write_rate(now_ms) };
    let (mut cached, mut counted_from) = ([0.0; 3], log.size);
    for sums in newer {
        if counted_from > 0 {
            let from = log.position_at(now_ms - (sums.age * 1e3) as i64).min(counted_from);
            for (cached, part) in cached.iter_mut().zip(&parts) {
                *cached +=
                    log.cached_bytes(part.start.max(from)..part.end.min(counted_from)) as f64;
            }
            counted_from = from;
        }
        for (reads, mover) in [&writer].into_iter().chain(readers).take(3).enumerate() {
            sums.rates[reads] +=
                if mover.position >= counted_from { mover.bytes_per_second } else { 0.0 };
        }
        sums.cached = std::array::from_fn(|reads| sums.cached[reads] + cached[reads]);
    }
}

impl Eviction {
    /// Each log comes with its readers, in order of position, furthest first.
    pub fn new<'a>(
        memory: PageCache,
        logs: impl IntoIterator<Item = (&'a ScannedLog, &'a [Reader])>,
        now_ms: i64,
    ) -> Self {
        let ages = std::iter::successors(Some(1.0), |age| Some(age * AGE_STEP));
        let ages = [0.0].into_iter().chain(ages.take_while(|age| *age < HORIZON_SECONDS));
        let mut newer: Vec<_> = ages.map(|age| Newer { age, ..Newer::default() }).collect();
        let mut size = 0;
        for (log, readers) in logs.into_iter().filter(|(log, _)| log.size > 0) {
            size += log.size;
            add_log(&mut newer, log, readers, now_ms);
        }
        let Newer { cached: [cached, once, twice], rates, .. } = newer[newer.len() - 1];
        let capacity = memory.free_bytes + memory.active_bytes + memory.inactive_bytes;
        let (free, active) = (memory.free_bytes as f64, memory.active_bytes as f64);
        let is_full = free <= capacity as f64 * FULL_SHARE;
        // The cache has been full for no longer than it took to write what has been evicted.
        let is_deactivating = is_full && active + free >= active_limit(capacity) * NEARLY;
        let evicted = if is_deactivating { (size as f64 - cached).max(0.0) } else { 0.0 };
        let share = |part: f64, whole: f64| (part / whole.max(1.0)).clamp(0.0, 1.0);
        // About as many bytes have left the active list as have been evicted. That tells whether
        // one reader activates pages at all, but no longer how many.
        let bound = share(active + evicted - twice, once - twice).min(ONE_READER_SHARE);
        let active_shares = [
            share(active - twice, once - twice).max(bound),
            if active + evicted >= twice / 2.0 && active > 0.0 {
                1.0
            } else {
                share(active, twice)
            },
        ];
        let mut eviction = Self {
            now_ms,
            newer,
            active_shares,
            capacity: capacity as f64,
            active,
            max_active: active_limit(capacity),
            write_rate: rates[0],
            activation_rate: 0.0,
            full_at: if rates[0] > 0.0 { free / rates[0] } else { f64::INFINITY },
            deactivating_since: -evicted / rates[0].max(1.0),
        };
        eviction.activation_rate = eviction.active_part(rates);
        eviction
    }

    fn active_part(&self, [_, once, twice]: ByReads) -> f64 {
        (once - twice).max(0.0) * self.active_shares[0] + twice * self.active_shares[1]
    }

    fn newer_than(&self, age: f64) -> Newer {
        let next =
            self.newer.partition_point(|sums| sums.age <= age).clamp(1, self.newer.len() - 1);
        let (young, old) = (self.newer[next - 1], self.newer[next]);
        let share = ((age - young.age) / (old.age - young.age)).clamp(0.0, 1.0);
        let between = |at: usize| young.cached[at] + (old.cached[at] - young.cached[at]) * share;
        Newer { age, cached: std::array::from_fn(between), rates: young.rates }
    }

    /// How many bytes will have left the active list by `time`, counted from now.
    fn deactivated(&self, time: f64) -> f64 {
        match time {
            _ if time < 0.0 => self.activation_rate * time.max(self.deactivating_since),
            _ if time < self.full_at => 0.0,
            _ => (self.active + self.activation_rate * time - self.max_active).max(0.0),
        }
    }

    /// The time until some of the bytes that `reader` has yet to read are evicted, if that ever
    /// happens. `readers` are all those of `log`, in order of position, furthest first.
    pub fn seconds_left(
        &self,
        log: &ScannedLog,
        reader: Reader,
        readers: &[Reader],
    ) -> Option<f64> {
        let ahead = readers.iter().take_while(|other| other.position > reader.position);
        let ahead = ahead.filter(|other| other.bytes_per_second >= reader.bytes_per_second);
        let ahead: Vec<_> = ahead.take(2).collect();
        let own = NextByte::new(self, log, reader);
        let own = match ahead.len() == 2 && self.active_shares[1] >= NEARLY {
            true => own.evicted_from_active_list(),
            false => own.evicted_from_inactive_list(),
        };
        // A gap ahead of the foremost two readers is ahead of this reader too.
        let gaps =
            ahead.iter().map(|it| NextByte::new(self, log, **it).evicted_from_inactive_list());
        gaps.chain([own]).flatten().reduce(f64::min)
    }
}

/// The byte that a reader needs next, which changes as the reader goes on.
struct NextByte<'a> {
    cache: &'a Eviction,
    log: &'a ScannedLog,
    reader: Reader,
    log_rate: f64,
    /// The rate at which newer bytes than this one join the active list.
    activation_rate: f64,
}

impl<'a> NextByte<'a> {
    fn new(cache: &'a Eviction, log: &'a ScannedLog, reader: Reader) -> Self {
        let log_rate = log.write_rate(cache.now_ms);
        let byte = Self { cache, log, reader, log_rate, activation_rate: 0.0 };
        // Readers of about the same age, such as the group on its other partitions, are not ahead.
        let age = -byte.written(0.0).unwrap_or(0.0);
        Self { activation_rate: cache.active_part(cache.newer_than(age * NEARLY).rates), ..byte }
    }

    /// When the byte that is next at `time` is written. `None` once the reader has caught up.
    fn written(&self, time: f64) -> Option<f64> {
        let size = self.log.size as f64;
        match self.reader.position as f64 + self.reader.bytes_per_second * time {
            position if position >= size + self.log_rate * time => None,
            position if position >= size => Some((position - size) / self.log_rate),
            position => {
                let ms = self.log.written_ms(position as u64)? - self.cache.now_ms;
                Some(ms.min(0) as f64 / 1e3)
            }
        }
    }

    /// At a `time` when the cache is full: when the byte was written, how many cached bytes are
    /// newer, and how many of those have been activated.
    fn newer(&self, time: f64) -> Option<[f64; 3]> {
        let cache = self.cache;
        let written = self.written(time).filter(|_| time >= cache.full_at)?;
        let (cached, since) = (cache.newer_than(-written).cached, time - written.max(0.0));
        let activated = cache.active_part(cached) + self.activation_rate * since;
        Some([written, cached[0] + cache.write_rate * since, activated])
    }

    /// A byte that no reader has activated is evicted once the inactive list holds only bytes that
    /// joined the list after it.
    fn evicted_from_inactive_list(&self) -> Option<f64> {
        let cache = self.cache;
        first_time(|time| {
            self.newer(time).is_some_and(|[written, all, activated]| {
                let active = cache.max_active.min(cache.active + cache.activation_rate * time);
                let rejoined = cache.deactivated(time) - cache.deactivated(written);
                all - activated + rejoined >= cache.capacity - active
            })
        })
    }

    /// An activated byte passes through the active list, and then through the inactive list.
    fn evicted_from_active_list(&self) -> Option<f64> {
        let cache = self.cache;
        // How many bytes have followed this one from the active list to the inactive list.
        let followed = |time| Some(self.newer(time)?[2] - cache.max_active).filter(|it| *it >= 0.0);
        let inactive_from = first_time(|time| followed(time).is_some())?;
        let unread_share = (cache.write_rate / self.activation_rate.max(1.0) - 1.0).max(0.0);
        first_time(|time| {
            followed(time).is_some_and(|bytes| {
                let unread = (bytes * unread_share)
                    .min(cache.write_rate * (time - cache.deactivating_since));
                // The reader activates each byte again, which pushes another off the active list.
                let reread = self.reader.bytes_per_second * (time - inactive_from).max(0.0);
                bytes + unread + reread.min(cache.max_active / 2.0)
                    >= cache.capacity - cache.max_active
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Consumed;
    use super::*;

    /// The cached size of the example log, which is written at 1,000 bytes a second.
    const SIZE: u64 = 100_000;
    const TAIL: Reader = Reader { position: SIZE, bytes_per_second: 1000.0 };

    fn reader(position: u64, bytes_per_second: f64) -> Reader {
        Reader { position, bytes_per_second }
    }

    fn memory([free_bytes, active_bytes, inactive_bytes]: [u64; 3]) -> PageCache {
        PageCache { free_bytes, active_bytes, inactive_bytes }
    }

    /// Checks the forecast for the last of `readers`, given the free, active and inactive bytes.
    #[track_caller]
    fn check(bytes: [u64; 3], readers: &[Reader], expected: Option<f64>) {
        check_after_evicting(0, bytes, readers, expected);
    }

    /// The readers' positions count from the end of the `evicted` bytes.
    #[track_caller]
    fn check_after_evicting(
        evicted: u64,
        bytes: [u64; 3],
        readers: &[Reader],
        expected: Option<f64>,
    ) {
        let (end, shift) =
            (evicted + SIZE, |it: &Reader| reader(evicted + it.position, it.bytes_per_second));
        let readers: Vec<_> = readers.iter().map(shift).collect();
        let mut log = ScannedLog::example(end, std::slice::from_ref(&(evicted..end)));
        let (offset, sent) =
            (readers[0].position as i64, readers.iter().map(|it| it.position).sum());
        log.consumed = Some(Consumed { offset, bytes: sent, wall_ms: end as i64 });
        let eviction = Eviction::new(memory(bytes), [(&log, &readers[..])], end as i64);
        let found = eviction.seconds_left(&log, readers[readers.len() - 1], &readers);
        let is_close = found.zip(expected).is_some_and(|(a, b)| (a - b).abs() <= 0.5 + b / 50.0);
        assert!(is_close || found == expected, "{found:?}, not {expected:?}");
    }

    #[test]
    fn with_nothing_active_the_free_memory_and_all_older_bytes_go_first() {
        check([0, 0, SIZE], &[reader(20_000, 0.0)], Some(20.0));
        check([30_000, 0, SIZE], &[reader(20_000, 0.0)], Some(50.0));
        check([30_000, 0, SIZE], &[reader(20_000, 500.0)], Some(100.0));
        check([0, 0, SIZE], &[reader(20_000, 900.0)], Some(200.0));
    }

    #[test]
    fn other_files_inactive_pages_are_room_too() {
        check([0, 0, SIZE + 40_000], &[reader(20_000, 0.0)], Some(60.0));
    }

    #[test]
    fn a_reader_that_catches_up_stays() {
        check([0, 0, SIZE], &[reader(20_000, 1500.0)], None);
    }

    #[test]
    fn bytes_that_a_reader_has_activated_outlast_those_ahead_of_it() {
        check([100_000, 25_000, 75_000], &[reader(25_000, 250.0)], Some(100.0));
    }

    #[test]
    fn once_the_active_list_is_at_its_share_a_byte_lasts_one_pass_of_the_inactive_list() {
        check_after_evicting(SIZE, [0, 50_000, 50_000], &[TAIL, reader(90_000, 0.0)], Some(40.0));
        check_after_evicting(SIZE, [0, 50_000, 50_000], &[TAIL, reader(90_000, 500.0)], Some(72.0));
    }

    #[test]
    fn the_forecast_does_not_jump_when_the_cache_becomes_full() {
        let readers = [TAIL, reader(50_000, 0.0)];
        check([6000, 45_000, 55_000], &readers, Some(11.0));
        check([0, 45_000, 55_000], &readers, Some(5.0));
    }

    #[test]
    fn a_byte_that_two_others_have_read_passes_through_both_lists() {
        check_after_evicting(
            SIZE,
            [0, 50_000, 50_000],
            &[TAIL, TAIL, reader(90_000, 0.0)],
            Some(90.0),
        );
        check([50_000, SIZE, 0], &[TAIL, TAIL, reader(20_000, 0.0)], Some(70.0));
    }

    #[test]
    fn a_stopped_reader_falls_out_with_a_slow_one_that_is_ahead_of_it() {
        let readers = [TAIL, reader(90_000, 500.0), reader(85_000, 0.0)];
        check_after_evicting(SIZE, [0, 50_000, 50_000], &readers, Some(72.0));
    }

    #[test]
    fn writes_to_another_log_evict_an_idle_one_and_without_writes_nothing_is_evicted() {
        let idle = ScannedLog::example(10_000, std::slice::from_ref(&(0..10_000)));
        let busy = ScannedLog::example(1_000_000, std::slice::from_ref(&(0..1_000_000)));
        let (stopped, memory) = ([reader(0, 0.0)], memory([50_000, 0, 1_010_000]));
        let left = |logs: &[(&ScannedLog, &[Reader])]| {
            let eviction = Eviction::new(memory, logs.iter().copied(), 1_000_000);
            eviction.seconds_left(&idle, stopped[0], &stopped).map(f64::round)
        };
        assert!(
            left(&[(&idle, &stopped), (&busy, &[])]).is_some_and(|it| (50.0..90.0).contains(&it))
        );
        assert_eq!(left(&[(&idle, &stopped)]), None);
    }

    #[test]
    fn the_active_list_may_take_more_of_a_larger_cache() {
        assert_eq!(active_limit(512 << 20), f64::from(256 << 20));
        assert_eq!(active_limit(10 << 30), (10u64 << 30) as f64 * 10.0 / 11.0);
    }
}
