//! A node's TLS configurations. A thread of its own reads their files each second, so that new
//! connections get a changed certificate. One that does not load, or has expired, leaves the last
//! one in use.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use penstock_config::{NodeConfig, Outgoing, Tls, read_whole};
use penstock_core::access::ANONYMOUS;
use penstock_core::metadata::Overrides;
use penstock_net::{ConnectionOptions, Handshake, PreAuthLimits};
use penstock_security::sasl::Dialect;
use penstock_security::{Dialer, Mapper, tls};
use rustls::{ServerConfig, ServerConnection};

use super::Shared;

const REVIEW: Duration = Duration::from_secs(1);
const GREETING_PATIENCE: Duration = Duration::from_secs(3);

/// The locks are taken once for each connection.
pub(super) struct Keys {
    /// By listener.
    served: Vec<Option<(Slot<Arc<ServerConfig>>, Mapper)>>,
    /// By dialect.
    dialers: [Slot<Dialer>; 2],
}

type Load<T> = Box<dyn Fn(Option<Tls>) -> Result<T, String> + Send + Sync>;

struct Slot<T> {
    listener: String,
    settings: Option<Tls>,
    load: Load<T>,
    /// With the fingerprint of the files as they were last tried.
    current: RwLock<(T, u64)>,
}

fn fingerprint(settings: &Option<Tls>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for store in settings.iter().flat_map(|tls| [&tls.keystore, &tls.separate_key, &tls.truststore])
    {
        let contents =
            store.location.as_ref().map(|path| File::open(path).and_then(read_whole).ok());
        contents.hash(&mut hasher);
    }
    hasher.finish()
}

impl<T: Clone> Slot<T> {
    fn new(listener: &str, settings: Option<Tls>, load: Load<T>) -> Result<Self> {
        let seen = fingerprint(&settings);
        let loaded =
            load(settings.clone()).map_err(|why| anyhow!("for the listener {listener}, {why}"))?;
        Ok(Self { listener: listener.into(), settings, load, current: RwLock::new((loaded, seen)) })
    }

    fn get(&self) -> T {
        self.current.read().expect("a panic ends the process").0.clone()
    }

    /// `role` completes "the certificates that this node ... the listener".
    fn review(&self, live: &Overrides, role: &str) {
        let settings = self.settings.clone().map(|tls| tls.moved(&self.listener, live));
        let (seen, listener) = (fingerprint(&settings), &self.listener);
        if seen == self.current.read().expect("a panic ends the process").1 {
            return;
        }
        let outcome = settings
            .iter()
            .try_for_each(penstock_security::check_expiry)
            .and_then(|()| (self.load)(settings));
        let kept = outcome.as_ref().cloned().unwrap_or_else(|_| self.get());
        *self.current.write().expect("a panic ends the process") = (kept, seen);
        match outcome {
            Ok(_) => tracing::info!("reloaded the certificates that this node {role} {listener}"),
            Err(why) => {
                tracing::error!("keeping the certificates that this node {role} {listener}: {why}")
            }
        }
    }
}

impl Keys {
    pub fn load(config: &NodeConfig) -> Result<Self> {
        let served = config.listeners.iter().map(|listener| {
            let Some(settings) = &listener.security.tls else { return Ok(None) };
            let load =
                Box::new(|settings: Option<Tls>| tls::server(&settings.expect("it has TLS")));
            let mapper = Mapper::new(&settings.mapping_rules).map_err(|why| anyhow!(why))?;
            Ok(Some((Slot::new(&listener.name, Some(settings.clone()), load)?, mapper)))
        });
        let dialer = |listener: &str, Outgoing { tls, login }: Outgoing| {
            Slot::new(
                listener,
                tls,
                Box::new(move |tls| Dialer::new(&Outgoing { tls, login: login.clone() })),
            )
        };
        let (controllers, to_controllers) = config.security.to_controllers.clone();
        Ok(Self {
            served: served.collect::<Result<_>>()?,
            dialers: [
                dialer(&config.inter_broker_listener, config.security.to_brokers.clone())?,
                dialer(&controllers, to_controllers)?,
            ],
        })
    }

    pub fn dialer(&self, dialect: Dialect) -> Dialer {
        self.dialers[dialect as usize].get()
    }

    /// For a connection to another node.
    pub fn greeting(&self, dialect: Dialect, host: &str) -> Option<Handshake> {
        let (dialer, host) =
            (Some(self.dialer(dialect)).filter(|it| !it.is_plain())?, host.to_string());
        Some(Box::new(move |socket| {
            let channel = dialer.greet(socket, &host, dialect, GREETING_PATIENCE)?.channel;
            Ok((channel.socket, channel.tls.map(Into::into)))
        }))
    }

    /// For a connection that `listener` has taken.
    pub fn terms(&self, listener: usize, config: &NodeConfig) -> ConnectionOptions {
        let start = |(slot, _): &(Slot<_>, _)| {
            ServerConnection::new(slot.get()).expect("its configuration is sound").into()
        };
        let (tls, has_login) = (
            self.served[listener].as_ref().map(start),
            config.listeners[listener].security.sasl.is_some(),
        );
        let probation = (tls.is_some() || has_login).then(|| PreAuthLimits {
            max_frame_bytes: if has_login { config.security.max_login_bytes } else { usize::MAX },
            patience: Duration::from_millis(config.security.login_timeout_ms),
        });
        ConnectionOptions { tls, probation, keepsake: None }
    }

    /// Whom a finished TLS handshake shows the caller to be. `None` leaves that to a login.
    pub fn principal(
        &self,
        listener: usize,
        certificate: Option<Vec<u8>>,
        config: &NodeConfig,
    ) -> Option<Result<String, String>> {
        let (_, mapper) = self.served[listener].as_ref()?;
        let named = || certificate.map_or(Ok(ANONYMOUS.into()), |it| mapper.principal(&it));
        config.listeners[listener].security.sasl.is_none().then(named)
    }
}

pub(super) fn watch(shared: Arc<Shared>) -> io::Result<()> {
    let keys = &shared.keys;
    if keys.served.iter().all(Option::is_none)
        && keys.dialers.iter().all(|it| it.settings.is_none())
    {
        return Ok(());
    }
    let review = move || {
        loop {
            std::thread::sleep(REVIEW);
            let image = shared.standing.lock().expect("a panic ends the process").0.image.clone();
            let live = crate::view::layers(&image, &shared.node.config).node;
            shared
                .keys
                .served
                .iter()
                .flatten()
                .for_each(|(slot, _)| slot.review(live, "serves on"));
            shared.keys.dialers.iter().for_each(|slot| slot.review(live, "connects with to"));
        }
    };
    std::thread::Builder::new().name("certificates".into()).spawn(review).map(drop)
}
