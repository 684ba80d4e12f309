//! Authentication and authorization on the controller listener. The control plane hears of a peer
//! only once that peer has passed TLS and SASL, and only while it has ClusterAction on the cluster.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use penstock_broker::{CLUSTER, Pool};
use penstock_core::access::{ANONYMOUS, Access, Mechanism, Operation, Subject};
use penstock_core::{Millis, Uuid};
use penstock_net::{Chunk, Reactor};
use penstock_protocol::ConnectionId;
use penstock_security::audit::Event;
use penstock_security::sasl::{Authenticator, Realm, SaslStep, controller};

use crate::shared::{ControlEnvelope, Shared};

const WARNING_INTERVAL_MS: Millis = 10_000;
const MAX_PASSWORD_CHECKS: usize = 256;

pub(super) struct ControllerAuthenticator {
    shared: Arc<Shared>,
    /// Unknown users' salts are drawn from this until the id of the metadata log is known.
    pepper: String,
    peers: BTreeMap<ConnectionId, Peer>,
    password_checks: usize,
    /// Rejected connections, each with when it is closed and the frame that it is sent then.
    delayed_closes: VecDeque<(Millis, ConnectionId, Bytes)>,
    warn_at: Millis,
}

struct Peer {
    listener: usize,
    address: IpAddr,
    sasl: Authenticator,
    state: State,
}

enum State {
    Authenticating,
    /// The peer waits for a password check, or for its delayed close. Its frames are ignored.
    Waiting,
    /// The peer has authenticated as this principal.
    Accepted(String),
}

pub(super) struct AuthContext<'a> {
    pub reactor: &'a mut Reactor<()>,
    pub access: &'a Access,
    /// This id is the same on every node and after a restart, as a real user's salt is.
    pub metadata_log_id: Uuid,
    pub now_ms: Millis,
}

/// What the control plane is to be told of a connection.
pub(super) enum Decision {
    Wait,
    Accept,
    PassFrame,
    Close,
}

impl ControllerAuthenticator {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (peers, password_checks, delayed_closes, warn_at) = Default::default();
        let pepper = penstock_security::sasl::scram::random_text();
        Self { shared, pepper, peers, password_checks, delayed_closes, warn_at }
    }

    pub fn count(&self) -> usize {
        self.peers.len()
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.peers.remove(&id);
    }

    /// Logs a warning, unless one was logged lately.
    pub fn warn_throttled(&mut self, text: impl Display, now_ms: Millis) {
        if self.warn_at <= now_ms {
            self.warn_at = now_ms + WARNING_INTERVAL_MS;
            tracing::warn!("{text}");
        }
    }

    fn peer(&mut self, id: ConnectionId) -> &mut Peer {
        self.peers.get_mut(&id).expect("the caller has found the peer")
    }

    pub fn accepted(
        &mut self,
        id: ConnectionId,
        listener: usize,
        address: IpAddr,
        ctx: AuthContext,
    ) -> Decision {
        let (address, sasl) = (address.to_canonical(), Authenticator::default());
        self.peers.insert(id, Peer { listener, address, sasl, state: State::Authenticating });
        match &self.shared.node.config.listeners[listener].security {
            security if security.tls.is_some() || security.sasl.is_some() => Decision::Wait,
            _ => self.accept(id, ANONYMOUS.into(), None, ctx),
        }
    }

    /// Takes the certificate of a peer that has finished its TLS handshake.
    pub fn secured(
        &mut self,
        id: ConnectionId,
        certificate: Option<Vec<u8>>,
        ctx: AuthContext,
    ) -> Decision {
        let Some(peer) = self.peers.get(&id) else { return Decision::Wait };
        let Shared { certificates, node, .. } = &*self.shared;
        match certificates.principal(peer.listener, certificate, &node.config) {
            Some(Ok(principal)) => self.accept(id, principal, None, ctx),
            Some(Err(cause)) => {
                self.audit_login(id, Err((None, &cause)));
                self.reject(id, &cause, ctx)
            }
            None => Decision::Wait,
        }
    }

    fn audit_login(&self, id: ConnectionId, outcome: Result<&str, (Option<&str>, &str)>) {
        let (peer, node) = (&self.peers[&id], &self.shared.node);
        let listener = &node.config.listeners[peer.listener];
        let mechanism = peer.sasl.mechanism().map_or(listener.security.protocol(), Mechanism::name);
        node.audit(|| Event::login(&listener.name, mechanism, peer.address, outcome));
    }

    /// Takes the fault that has ended a connection, which is a failed login if it came before one.
    pub fn failed(&self, id: ConnectionId, fault: &str) {
        if self.peers.get(&id).is_some_and(|peer| matches!(peer.state, State::Authenticating)) {
            self.audit_login(id, Err((None, fault)));
        }
    }

    fn authorize(&self, principal: &str, address: IpAddr, access: &Access) -> Result<(), String> {
        let authorizer = self.shared.node.config.security.authorizer.as_ref();
        let subject = Subject { principal, address };
        match authorizer
            .is_none_or(|it| it.allows(&access.acls, subject, Operation::ClusterAction, CLUSTER))
        {
            true => Ok(()),
            false => {
                let resource = format!("{:?}:{}", CLUSTER.0, CLUSTER.1);
                self.shared
                    .node
                    .audit(|| Event::denial(principal, address, "ClusterAction".into(), resource));
                Err(format!(
                    "{principal:?} lacks ClusterAction on the cluster; nodes belong in super.users"
                ))
            }
        }
    }

    /// `token` is the server's last SASL token, if SASL was used.
    fn accept(
        &mut self,
        id: ConnectionId,
        principal: String,
        token: Option<&[u8]>,
        ctx: AuthContext,
    ) -> Decision {
        if principal != ANONYMOUS || token.is_some() {
            self.audit_login(id, Ok(&principal));
        }
        if let Err(cause) = self.authorize(&principal, self.peers[&id].address, ctx.access) {
            return self.reject(id, &cause, ctx);
        }
        self.peer(id).state = State::Accepted(principal);
        ctx.reactor.mark_authenticated(id);
        if let Some(token) = token {
            ctx.reactor.send(id, Chunk::Memory(controller::reply(Ok(token))));
        }
        Decision::Accept
    }

    fn reject(&mut self, id: ConnectionId, cause: &str, ctx: AuthContext) -> Decision {
        let Peer { listener, address, state, .. } = self.peer(id);
        let was_accepted = matches!(std::mem::replace(state, State::Waiting), State::Accepted(_));
        let (listener, address, config) = (*listener, *address, &self.shared.node.config);
        let is_told = config.listeners[listener].security.sasl.is_some() && !was_accepted;
        let frame = if is_told { controller::reply(Err(cause)) } else { Bytes::new() };
        self.delayed_closes.push_back((ctx.now_ms + config.security.failure_delay_ms, id, frame));
        let text = format_args!("refusing a controller connection from {address}: {cause}");
        self.warn_throttled(text, ctx.now_ms);
        if was_accepted { Decision::Close } else { Decision::Wait }
    }

    pub fn frame(&mut self, id: ConnectionId, frame: &[u8], ctx: AuthContext) -> Decision {
        let Some(peer) = self.peers.get_mut(&id) else { return Decision::Wait };
        let has_expired = peer.sasl.expires_ms().is_some_and(|expires_ms| expires_ms <= ctx.now_ms);
        let sasl = &self.shared.node.config.listeners[peer.listener].security.sasl;
        let step = match (&peer.state, sasl) {
            // A peer whose session has expired dials again at once.
            (State::Accepted(_), _) if has_expired => return Decision::Close,
            (State::Accepted(_), _) => return self.pass_frame(id, ctx),
            (State::Waiting, _) | (_, None) => return Decision::Wait,
            (_, Some(settings)) if peer.sasl.is_exchanging() => {
                let is_known = ctx.metadata_log_id != Uuid::default();
                let pepper = if is_known { &ctx.metadata_log_id.0 } else { self.pepper.as_bytes() };
                let tokens = self.shared.node.token_validators.get(&peer.listener);
                peer.sasl.step(
                    frame,
                    Realm { settings, access: ctx.access, pepper, tokens },
                    ctx.now_ms,
                )
            }
            (_, Some(settings)) => {
                match controller::read_opening(frame).map(|name| peer.sasl.begin(name, settings)) {
                    Some(Ok(())) => SaslStep::Challenge(Vec::new()),
                    Some(Err(error)) => SaslStep::refusal(error.message),
                    None => SaslStep::refusal("it did not authenticate"),
                }
            }
        };
        self.carry_out(id, step, ctx)
    }

    /// The ACLs are checked for every frame, since they may have changed.
    fn pass_frame(&mut self, id: ConnectionId, ctx: AuthContext) -> Decision {
        let Peer { state: State::Accepted(principal), address, .. } = &self.peers[&id] else {
            return Decision::Wait;
        };
        match self.authorize(principal, *address, ctx.access) {
            Ok(()) => Decision::PassFrame,
            Err(cause) => self.reject(id, &cause, ctx),
        }
    }

    /// Takes the result of a password check.
    pub fn checked(&mut self, id: ConnectionId, step: SaslStep, ctx: AuthContext) -> Decision {
        self.password_checks -= 1;
        let Some(peer) = self.peers.get_mut(&id) else { return Decision::Wait };
        let settings = self.shared.node.config.listeners[peer.listener].security.sasl.as_ref();
        let step = peer.sasl.resume(step, settings.expect("the listener uses SASL"), ctx.now_ms);
        self.carry_out(id, step, ctx)
    }

    fn carry_out(&mut self, id: ConnectionId, step: SaslStep, ctx: AuthContext) -> Decision {
        match step {
            SaslStep::Challenge(token) => {
                ctx.reactor.send(id, Chunk::Memory(controller::reply(Ok(&token))))
            }
            SaslStep::Accepted { principal, token, .. } => {
                return self.accept(id, principal, Some(&token), ctx);
            }
            SaslStep::Refused { cause, user } => {
                self.audit_login(id, Err((user.as_deref(), &cause)));
                return self.reject(id, &cause, ctx);
            }
            SaslStep::Check(_) if self.password_checks >= MAX_PASSWORD_CHECKS => {
                return self.reject(id, "too many authentications are waiting", ctx);
            }
            SaslStep::Check(check) => {
                self.password_checks += 1;
                self.peer(id).state = State::Waiting;
                let (shared, pool) = (self.shared.clone(), Pool::of_check(&check));
                let run =
                    move || shared.control.post(ControlEnvelope::PasswordChecked(id, check.run()));
                self.shared.pools.get(pool, None).run(run);
            }
        }
        Decision::Wait
    }

    /// Makes the delayed closes that are due, and returns when the next one is.
    pub fn tick(&mut self, reactor: &mut Reactor<()>, now_ms: Millis) -> Option<Millis> {
        while let Some((_, id, frame)) = self.delayed_closes.pop_front_if(|it| it.0 <= now_ms) {
            reactor.send(id, Chunk::Memory(frame));
            reactor.close(id);
            self.forget(id);
        }
        self.delayed_closes.front().map(|first| first.0)
    }
}
