//! Questions about a partition's offsets: its ends, its epochs, and the record at a time.

use penstock_core::{ErrorCode, LeaderEpoch, Offset};
use penstock_storage::Result;
use penstock_storage::log::{Log, LookupResult, TimestampAndOffset};

use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::{Answer, Fact, Find, Found, Target, Ticket};
use crate::shard::Env;

pub(super) fn end_of_epoch(
    log: &Log,
    epoch: LeaderEpoch,
    current: LeaderEpoch,
) -> (LeaderEpoch, Offset) {
    // The current epoch may have written nothing yet.
    if epoch == current { (epoch, log.end()) } else { log.epochs().end_of(epoch, log.end()) }
}

impl Replica {
    pub(super) fn find(&mut self, ticket: Ticket, find: Find, env: &mut Env) {
        if let Some(found) = self.try_find(ticket, find, env).transpose() {
            env.out.answer(ticket, Answer::Found(found));
        }
    }

    /// `None` if the answer comes later.
    fn try_find(
        &mut self,
        ticket: Ticket,
        find: Find,
        env: &mut Env,
    ) -> std::result::Result<Option<Fact>, ErrorCode> {
        if let Target::Size = find.target {
            let log = self.log().ok_or(ErrorCode::KafkaStorageError)?;
            let lag = self.lag(log);
            let damaged = log.damage().map(|damage| damage.offsets.clone()).collect();
            return Ok(Some(Fact::Stored {
                log_dir: self.log_dir,
                bytes: log.size(),
                lag,
                damaged,
            }));
        }
        if let Target::Producers = find.target {
            let log = self.log().ok_or(ErrorCode::NotLeaderOrFollower)?;
            return Ok(Some(Fact::Producers(super::transactional::producers(log))));
        }
        self.check_leader(find.leader_epoch, env.me())?;
        let no_match = self.no_match();
        let visible_end = self.visible_end(find.is_stable);
        let (Role::Leader(leader), Some(log)) = (&self.role, self.storage.log_mut()) else {
            self.early_finds.push((ticket, find));
            return Ok(None);
        };
        let at = |offset, leader_epoch| {
            Fact::At(TimestampAndOffset { offset, timestamp: -1, leader_epoch })
        };
        let interval_bytes = self.config.index_interval_bytes;
        let work = match find.target {
            Target::Time(time, from) => log.find_time(time, from, interval_bytes),
            Target::MaxTime(from) => log.find_greatest_time(from, interval_bytes),
            Target::NewStart(offset, deadline_ms) => {
                // Until then a committed offset could be taken for one out of range.
                no_match.map_err(|_| ErrorCode::LeaderNotAvailable)?;
                return self.delete_records(ticket, offset, deadline_ms).map(|()| None);
            }
            at_once => {
                return Ok(Some(match at_once {
                    Target::Start if log.start() == log.end() => at(log.start(), leader.epoch()),
                    Target::Start => at(log.start(), log.epochs().at(log.start())),
                    Target::LogEnd => at(log.end(), leader.epoch()),
                    Target::HighWatermark => no_match.map(|_| at(visible_end, leader.epoch()))?,
                    Target::EndOfEpoch(epoch)
                        if (LeaderEpoch(0)..=leader.epoch()).contains(&epoch) =>
                    {
                        let (epoch, end) = end_of_epoch(log, epoch, leader.epoch());
                        at(end, epoch)
                    }
                    _ => Fact::NoMatch,
                }));
            }
        };
        let Some(work) = work else {
            return no_match.map(Some);
        };
        let layout = log.layout();
        self.run(Lane::Urgent, env, move || Finished::Found(ticket, find, layout, work.run()));
        Ok(None)
    }

    /// That nothing committed matches can be said only once the high watermark is known.
    fn no_match(&self) -> Found {
        if self.may_show_high_watermark() {
            Ok(Fact::NoMatch)
        } else {
            Err(ErrorCode::OffsetNotAvailable)
        }
    }

    pub(super) fn find_finished(
        &mut self,
        ticket: Ticket,
        find: Find,
        outcome: Option<Result<LookupResult>>,
        env: &mut Env,
    ) {
        let found = match (outcome, find.target) {
            (Some(Err(error)), _) => {
                self.read_failed(&error, env);
                Err(ErrorCode::KafkaStorageError)
            }
            (Some(Ok(LookupResult::Damaged)), _) => Err(ErrorCode::KafkaStorageError),
            (Some(Ok(LookupResult::Found(timed))), _) if matches!(self.role, Role::Leader(_)) => {
                if timed.offset < self.visible_end(find.is_stable) {
                    Ok(Fact::At(timed))
                } else {
                    self.no_match()
                }
            }
            (Some(Ok(LookupResult::TryFrom(from))), Target::Time(time, _)) => {
                return self.find(ticket, Find { target: Target::Time(time, from), ..find }, env);
            }
            (Some(Ok(LookupResult::TryFrom(from))), Target::MaxTime(_)) => {
                return self.find(ticket, Find { target: Target::MaxTime(from), ..find }, env);
            }
            _ => return self.find(ticket, find, env),
        };
        env.out.answer(ticket, Answer::Found(found));
    }
}
