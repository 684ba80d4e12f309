//! Controlled shutdown: a node hands over its partitions, and then the active controller's role.
//! Each step has a timeout, so a node stops even without a quorum.

use penstock_core::Millis;
use tracing::warn;

use super::ControlPlane;

const PARTITIONS_TIMEOUT_MS: Millis = 5000;
const ROLE_TIMEOUT_MS: Millis = 1000;

#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    Partitions { until: Millis },
    Role { until: Millis },
}

impl Shutdown {
    pub fn deadline(self) -> Millis {
        let (Self::Partitions { until } | Self::Role { until }) = self;
        until
    }
}

impl ControlPlane {
    pub(super) fn begin_shutdown(&mut self, now: Millis) {
        self.shutdown.get_or_insert(Shutdown::Partitions { until: now + PARTITIONS_TIMEOUT_MS });
        let mut others = self.image.brokers.keys().filter(|it| **it != self.process.node);
        let has_other_brokers = others.any(|it| self.image.is_active(*it));
        let is_alone = !has_other_brokers && self.member.is_some() && self.image.quorum.len() <= 1;
        if let Some(broker) = &mut self.broker {
            broker.leaving = self.controlled_shutdown && !is_alone;
        }
    }

    /// Advances the controlled shutdown, and returns whether it is complete.
    pub(super) fn continue_shutdown(&mut self, now: Millis) -> bool {
        match self.shutdown {
            None => false,
            Some(Shutdown::Partitions { until }) => {
                let broker = self.broker.as_ref().filter(|it| it.leaving && it.epoch.is_some());
                if broker.is_some() && self.image.is_active(self.process.node) {
                    if now < until && !self.is_quorum_gone() {
                        return false;
                    }
                    warn!("stopping without a controlled shutdown: no controller has answered");
                }
                self.shutdown = Some(Shutdown::Role { until: now + ROLE_TIMEOUT_MS });
                self.has_work = true;
                self.is_quorum_gone() || !self.quorum().is_some_and(|quorum| quorum.hand_over(now))
            }
            // The successor may need this node to vote, and then to acknowledge its first entry.
            Some(Shutdown::Role { until }) => {
                now >= until || self.route.is_some() || self.is_quorum_gone()
            }
        }
    }
}
