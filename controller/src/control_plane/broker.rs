//! A broker's side of its registration: it registers once per run, then sends heartbeats. The
//! broker learns its own state only from the image.

use penstock_config::NodeConfig;
use penstock_core::metadata::{Broker, FeatureLevel, Image};
use penstock_core::{BrokerEpoch, Millis, Uuid};

use super::clock::Time;
use super::wire::ToController;
use crate::controller::{BrokerHeartbeat, Registration};

pub(super) struct BrokerRole {
    description: Broker,
    clean_epoch: Option<BrokerEpoch>,
    heartbeat_ms: Millis,
    session_ms: Millis,
    pub epoch: Option<BrokerEpoch>,
    pub may_register: bool,
    pub healthy: bool,
    pub leaving: bool,
    /// The epoch and heartbeat last sent. A change is sent at once, before `repeat_at`.
    sent: Option<(Option<BrokerEpoch>, BrokerHeartbeat)>,
    repeat_at: Option<Millis>,
    /// When the latest acknowledged heartbeat was sent, on the steady clock.
    acknowledged_at: Millis,
}

impl BrokerRole {
    pub fn new(
        config: &NodeConfig,
        incarnation: Uuid,
        clean_epoch: Option<BrokerEpoch>,
        time: Time,
    ) -> Self {
        let listeners = config.listeners.iter().filter(|listener| !listener.is_controller);
        let description = Broker {
            id: config.node_id,
            incarnation,
            endpoints: listeners.map(|it| (it.name.clone(), it.advertised.clone())).collect(),
            inter_broker_listener: config.inter_broker_listener.clone(),
            rack: config.rack.clone(),
            newest_level: FeatureLevel::NEWEST,
            ..Broker::default()
        };
        Self {
            description,
            clean_epoch,
            heartbeat_ms: config.broker_heartbeat_interval_ms,
            session_ms: config.broker_session_timeout_ms,
            epoch: None,
            may_register: false,
            healthy: true,
            leaving: false,
            sent: None,
            repeat_at: None,
            acknowledged_at: time.steady_ms,
        }
    }

    pub fn limit_level(&mut self, level: FeatureLevel) {
        self.description.newest_level = level;
    }

    /// Reads this broker's registration from the image. Fails if this process has lost it.
    pub fn observe(&mut self, image: &Image) -> Result<(), String> {
        let node = self.description.id;
        match (image.brokers.get(&node), self.epoch) {
            (Some(it), _) if it.incarnation == self.description.incarnation => {
                self.epoch = Some(it.epoch);
                Ok(())
            }
            (_, None) => Ok(()),
            (Some(_), _) => Err(format!("another process has registered with node.id {node}")),
            (None, _) => Err(format!("broker {node} was unregistered; start it again to rejoin")),
        }
    }

    /// Forgets what was sent, because the active controller has changed or there is none.
    pub fn reroute(&mut self) {
        (self.sent, self.repeat_at) = (None, None);
    }

    /// Returns the registration or heartbeat that is due, if any. `is_admitted` is false for a
    /// controller that the quorum may still reject.
    pub fn tick(&mut self, image: &Image, is_admitted: bool, time: Time) -> Option<ToController> {
        if !self.may_register || !(is_admitted || self.epoch.is_some()) {
            self.reroute();
            return None;
        }
        let registered = image.brokers.get(&self.description.id);
        let fenced = registered.is_some_and(|broker| broker.fenced);
        let heartbeat = BrokerHeartbeat { healthy: self.healthy, leaving: self.leaving, fenced };
        let replaces = registered.map(|broker| broker.epoch);
        let unchanged = self.sent.replace((replaces, heartbeat)) == Some((replaces, heartbeat));
        if unchanged && self.repeat_at.is_some_and(|at| time.awake_ms < at) {
            return None;
        }
        self.repeat_at = Some(time.awake_ms + self.heartbeat_ms);
        if self.epoch.is_some() {
            let (sent_at, applied) = (time.steady_ms, image.index);
            return Some(ToController::Heartbeat { heartbeat, sent_at, applied });
        }
        let (broker, clean_epoch) = (self.description.clone(), self.clean_epoch);
        let registration = Registration { broker, replaces, clean_epoch };
        (self.healthy && !self.leaving).then_some(ToController::Register(registration))
    }

    pub fn acknowledged(&mut self, sent_at: Millis, time: Time) {
        self.acknowledged_at = self.acknowledged_at.max(sent_at.min(time.steady_ms));
    }

    /// When the session times out, on the steady clock, since the controller does not know of this
    /// node's pauses.
    pub fn silent_at(&self) -> Millis {
        self.acknowledged_at + self.session_ms
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.repeat_at
    }
}
