//! The door of a controller's listener. The control plane hears of a caller only once it has
//! passed TLS and its login, and only for as long as it has ClusterAction on the cluster.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use penstock_core::access::{ANONYMOUS, Access, Operation, Subject};
use penstock_core::{Millis, Uuid};
use penstock_net::{Chunk, Reactor};
use penstock_protocol::ConnectionId;
use penstock_security::sasl::{Exchange, Realm, SaslStep, controller};

use super::Shared;
use super::control_thread::ControlLetter;
use crate::Lane;
use crate::shard::CLUSTER;

const COMPLAINT_INTERVAL_MS: Millis = 10_000;
const MAX_CHECKS_OUT: usize = 256;

pub(super) struct Gate {
    shared: Arc<Shared>,
    /// Unknown users' salts are drawn from it until the cluster's history is known.
    pepper: String,
    callers: BTreeMap<ConnectionId, Caller>,
    checks_out: usize,
    /// Failed logins, each with when it is told so.
    dismissals: VecDeque<(Millis, ConnectionId, Vec<u8>)>,
    complain_at: Millis,
}

struct Caller {
    listener: usize,
    address: IpAddr,
    stage: Stage,
}

enum Stage {
    Handshake,
    Exchanging(Exchange),
    /// For a helper, or to be dismissed.
    Waiting,
    In {
        principal: String,
        expires_ms: Millis,
    },
}

/// What each step needs.
pub(super) struct Scene<'a> {
    pub reactor: &'a mut Reactor<()>,
    pub access: &'a Access,
    /// The same on every node and after a restart, as a real user's salt is.
    pub metadata_log_id: Uuid,
    pub now_ms: Millis,
}

/// What the control plane is to be told.
pub(super) enum Verdict {
    Nothing,
    Admitted,
    /// The frame is for it.
    Passed,
    Expelled,
}

impl Gate {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (callers, checks_out, dismissals, complain_at) = Default::default();
        let pepper = penstock_security::sasl::scram::random_text();
        Self { shared, pepper, callers, checks_out, dismissals, complain_at }
    }

    pub fn count(&self) -> usize {
        self.callers.len()
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.callers.remove(&id);
    }

    /// Logs a warning, unless one was logged lately.
    pub fn complain(&mut self, what: impl Display, now_ms: Millis) {
        if self.complain_at <= now_ms {
            self.complain_at = now_ms + COMPLAINT_INTERVAL_MS;
            tracing::warn!("{what}");
        }
    }

    pub fn arrived(
        &mut self,
        id: ConnectionId,
        listener: usize,
        address: IpAddr,
        scene: Scene,
    ) -> Verdict {
        self.callers.insert(
            id,
            Caller { listener, address: address.to_canonical(), stage: Stage::Handshake },
        );
        match &self.shared.node.config.listeners[listener].security {
            security if security.tls.is_some() || security.sasl.is_some() => Verdict::Nothing,
            _ => self.admit(id, ANONYMOUS.into(), None, scene),
        }
    }

    pub fn secured(
        &mut self,
        id: ConnectionId,
        certificate: Option<Vec<u8>>,
        scene: Scene,
    ) -> Verdict {
        let Some(caller) = self.callers.get(&id) else { return Verdict::Nothing };
        match self.shared.keys.principal(caller.listener, certificate, &self.shared.node.config) {
            Some(Ok(principal)) => self.admit(id, principal, None, scene),
            Some(Err(cause)) => self.dismiss(id, &cause, scene),
            None => Verdict::Nothing,
        }
    }

    fn permit(&self, principal: &str, address: IpAddr, access: &Access) -> Result<(), String> {
        let authorizer = self.shared.node.config.security.authorizer.as_ref();
        let subject = Subject { principal, address };
        match authorizer
            .is_none_or(|it| it.allows(&access.acls, subject, Operation::ClusterAction, CLUSTER))
        {
            true => Ok(()),
            false => Err(format!(
                "{principal:?} lacks ClusterAction on the cluster; nodes belong in super.users"
            )),
        }
    }

    /// `token` is the last of a login, if there was one.
    fn admit(
        &mut self,
        id: ConnectionId,
        principal: String,
        token: Option<&[u8]>,
        scene: Scene,
    ) -> Verdict {
        if let Err(cause) = self.permit(&principal, self.callers[&id].address, scene.access) {
            return self.dismiss(id, &cause, scene);
        }
        let caller = self.callers.get_mut(&id).expect("it was just looked at");
        let sasl = self.shared.node.config.listeners[caller.listener].security.sasl.as_ref();
        let session_ms = sasl.and_then(|sasl| sasl.session_ms).unwrap_or(Millis::MAX);
        caller.stage = Stage::In { principal, expires_ms: scene.now_ms.saturating_add(session_ms) };
        scene.reactor.trust(id);
        token.into_iter().for_each(|token| send(id, controller::reply(Ok(token)), scene.reactor));
        Verdict::Admitted
    }

    fn dismiss(&mut self, id: ConnectionId, cause: &str, scene: Scene) -> Verdict {
        let caller = self.callers.get_mut(&id).expect("only a known caller is dismissed");
        let config = &self.shared.node.config;
        let was_in =
            matches!(std::mem::replace(&mut caller.stage, Stage::Waiting), Stage::In { .. });
        let is_told = config.listeners[caller.listener].security.sasl.is_some() && !was_in;
        let last_words = if is_told { controller::reply(Err(cause)) } else { Vec::new() };
        self.dismissals.push_back((
            scene.now_ms + config.security.failure_delay_ms,
            id,
            last_words,
        ));
        let address = caller.address;
        self.complain(
            format_args!("refusing a controller connection from {address}: {cause}"),
            scene.now_ms,
        );
        if was_in { Verdict::Expelled } else { Verdict::Nothing }
    }

    pub fn frame(&mut self, id: ConnectionId, frame: &[u8], scene: Scene) -> Verdict {
        let Some(caller) = self.callers.get(&id) else { return Verdict::Nothing };
        let node = self.shared.node.clone();
        let settings = match (&caller.stage, &node.config.listeners[caller.listener].security.sasl)
        {
            // The caller dials again at once.
            (Stage::In { expires_ms, .. }, _) if *expires_ms <= scene.now_ms => {
                return Verdict::Expelled;
            }
            (Stage::In { principal, .. }, _) => {
                let permitted = self.permit(principal, caller.address, scene.access);
                return permitted
                    .map_or_else(|cause| self.dismiss(id, &cause, scene), |()| Verdict::Passed);
            }
            (Stage::Waiting, _) | (_, None) => return Verdict::Nothing,
            (_, Some(settings)) => settings,
        };
        let is_known = scene.metadata_log_id != Uuid::default();
        let pepper = if is_known { &scene.metadata_log_id.0 } else { self.pepper.as_bytes() };
        let turn = match &mut self.callers.get_mut(&id).expect("it was just looked at").stage {
            Stage::Exchanging(exchange) => {
                exchange.step(frame, Realm { settings, access: scene.access, pepper })
            }
            greeting => match controller::read_opening(frame) {
                Some(mechanism) if settings.mechanisms.contains(&mechanism) => {
                    *greeting = Stage::Exchanging(Exchange::new(mechanism));
                    SaslStep::Challenge(Vec::new())
                }
                Some(mechanism) => {
                    SaslStep::refusal(format!("sasl.enabled.mechanisms lacks {}", mechanism.name()))
                }
                None => SaslStep::refusal("it did not log in"),
            },
        };
        self.follow(id, turn, scene)
    }

    pub fn checked(&mut self, id: ConnectionId, turn: SaslStep, scene: Scene) -> Verdict {
        self.checks_out -= 1;
        if self.callers.contains_key(&id) { self.follow(id, turn, scene) } else { Verdict::Nothing }
    }

    fn follow(&mut self, id: ConnectionId, turn: SaslStep, scene: Scene) -> Verdict {
        match turn {
            SaslStep::Challenge(token) => send(id, controller::reply(Ok(&token)), scene.reactor),
            SaslStep::Accepted { principal, token } => {
                return self.admit(id, principal, Some(&token), scene);
            }
            SaslStep::Refused { cause, .. } => return self.dismiss(id, &cause, scene),
            SaslStep::Check(_) if self.checks_out >= MAX_CHECKS_OUT => {
                return self.dismiss(id, "too many logins are waiting", scene);
            }
            SaslStep::Check(check) => {
                self.checks_out += 1;
                self.callers.entry(id).and_modify(|caller| caller.stage = Stage::Waiting);
                let shared = self.shared.clone();
                let run = move || shared.control.post(ControlLetter::Checked(id, check.run()));
                self.shared.helpers[Lane::Passwords as usize].run(run);
            }
        }
        Verdict::Nothing
    }

    /// Closes those whose time has come, and says when the next one's will.
    pub fn tick(&mut self, reactor: &mut Reactor<()>, now_ms: Millis) -> Option<Millis> {
        while let Some((_, id, last_words)) =
            self.dismissals.pop_front_if(|first| first.0 <= now_ms)
        {
            send(id, last_words, reactor);
            reactor.close(id);
            self.forget(id);
        }
        self.dismissals.front().map(|first| first.0)
    }
}

fn send(id: ConnectionId, frame: Vec<u8>, reactor: &mut Reactor<()>) {
    reactor.send(id, Chunk::Memory(frame.into()));
}
