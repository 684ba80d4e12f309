//! A node's TLS configurations. Their files are read again each second, so that new connections get
//! a changed certificate. If a new certificate does not load, or has expired, the last one stays in
//! use.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use penstock_config::{NodeConfig, Outgoing, Tls, read_whole};
use penstock_core::access::ANONYMOUS;
use penstock_core::metadata::Overrides;
use penstock_net::{ConnectionOptions, Handshake, PreAuthLimits};
use penstock_security::sasl::Dialect;
use penstock_security::{Dialer, Expiry, Mapper, expiries, tls};
use rustls::{ServerConfig, ServerConnection};

pub(super) const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

/// The locks are taken once for each connection.
pub(super) struct Certificates {
    /// What each listener serves, and how it maps a certificate to a principal.
    served: Vec<Option<(Reloadable<Arc<ServerConfig>>, Mapper)>>,
    /// How this node connects to brokers, and to controllers.
    dialers: [Reloadable<Dialer>; 2],
}

type Load<T> = Box<dyn Fn(Option<Tls>) -> Result<T, String> + Send + Sync>;

struct Reloadable<T> {
    listener: String,
    settings: Option<Tls>,
    load: Load<T>,
    /// The value in use, and the fingerprint of its files as they were last tried.
    current: RwLock<(T, u64)>,
    /// When the certificates of the value in use expire.
    expiries: RwLock<Vec<Expiry>>,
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

impl<T: Clone> Reloadable<T> {
    fn new(listener: &str, settings: Option<Tls>, load: Load<T>) -> Result<Self> {
        let seen = fingerprint(&settings);
        let loaded =
            load(settings.clone()).map_err(|why| anyhow!("for the listener {listener}, {why}"))?;
        let expiries = RwLock::new(settings.iter().flat_map(expiries).collect());
        let current = RwLock::new((loaded, seen));
        Ok(Self { listener: listener.into(), settings, load, current, expiries })
    }

    fn get(&self) -> T {
        self.current.read().expect("a panic ends the process").0.clone()
    }

    /// `role` completes "the certificates that this node ... the listener".
    fn reload(&self, overrides: &Overrides, role: &str) {
        let settings =
            self.settings.clone().map(|tls| tls.with_dynamic_locations(&self.listener, overrides));
        let (seen, listener) = (fingerprint(&settings), &self.listener);
        if seen == self.current.read().expect("a panic ends the process").1 {
            return;
        }
        let unexpired = settings.iter().try_for_each(penstock_security::check_expiry);
        let outcome = unexpired.and_then(|()| (self.load)(settings.clone()));
        let kept = outcome.as_ref().cloned().unwrap_or_else(|_| self.get());
        *self.current.write().expect("a panic ends the process") = (kept, seen);
        match outcome {
            Ok(_) => {
                let loaded = settings.iter().flat_map(expiries).collect();
                *self.expiries.write().expect("a panic ends the process") = loaded;
                tracing::info!("reloaded the certificates that this node {role} {listener}")
            }
            Err(why) => {
                tracing::error!("keeping the certificates that this node {role} {listener}: {why}")
            }
        }
    }
}

impl Certificates {
    pub fn load(config: &NodeConfig) -> Result<Self> {
        let served = config.listeners.iter().map(|listener| {
            let Some(settings) = &listener.security.tls else { return Ok(None) };
            let load =
                Box::new(|settings: Option<Tls>| tls::server(&settings.expect("it has TLS")));
            let mapper = Mapper::new(&settings.mapping_rules).map_err(|why| anyhow!(why))?;
            Ok(Some((Reloadable::new(&listener.name, Some(settings.clone()), load)?, mapper)))
        });
        let dialer = |listener: &str, Outgoing { tls, credentials }: Outgoing| {
            let load = move |tls| Dialer::new(&Outgoing { tls, credentials: credentials.clone() });
            Reloadable::new(listener, tls, Box::new(load))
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

    pub fn has_tls(&self) -> bool {
        self.served.iter().any(Option::is_some)
            || self.dialers.iter().any(|it| it.settings.is_some())
    }

    /// Reloads the stores whose files have changed, or that `overrides` have moved.
    pub fn reload(&self, overrides: &Overrides) {
        self.served.iter().flatten().for_each(|(served, _)| served.reload(overrides, "serves on"));
        self.dialers.iter().for_each(|dialer| dialer.reload(overrides, "connects with to"));
    }

    /// When each certificate in use expires. A store that several listeners share is listed once.
    pub fn expiries(&self) -> BTreeSet<Expiry> {
        let served = self.served.iter().flatten().map(|(served, _)| &served.expiries);
        let all = served.chain(self.dialers.iter().map(|dialer| &dialer.expiries));
        all.flat_map(|it| it.read().expect("a panic ends the process").clone()).collect()
    }

    pub fn dialer(&self, dialect: Dialect) -> Dialer {
        self.dialers[dialect as usize].get()
    }

    /// The TLS and SASL handshake for a connection to another node, if there is any.
    pub fn handshake(&self, dialect: Dialect, host: &str) -> Option<Handshake> {
        let (dialer, host) =
            (Some(self.dialer(dialect)).filter(|it| !it.is_plain())?, host.to_string());
        Some(Box::new(move |socket| {
            let channel = dialer.secure(socket, &host, dialect, HANDSHAKE_TIMEOUT)?.channel;
            Ok((channel.socket, channel.tls.map(Into::into)))
        }))
    }

    /// The TLS configuration that a listener serves now, if it has TLS.
    pub fn served(&self, listener: usize) -> Option<Arc<ServerConfig>> {
        self.served[listener].as_ref().map(|(served, _)| served.get())
    }

    /// The options for a connection that `listener` has accepted.
    pub fn options(&self, listener: usize, config: &NodeConfig) -> ConnectionOptions {
        let start = |(served, _): &(Reloadable<_>, _)| {
            ServerConnection::new(served.get()).expect("its configuration is sound").into()
        };
        let tls = self.served[listener].as_ref().map(start);
        let has_sasl = config.listeners[listener].security.sasl.is_some();
        let pre_auth = (tls.is_some() || has_sasl).then(|| PreAuthLimits {
            max_frame_bytes: if has_sasl { config.security.max_pre_auth_bytes } else { usize::MAX },
            timeout: Duration::from_millis(config.security.auth_timeout_ms),
        });
        ConnectionOptions { tls, pre_auth, permit: None }
    }

    /// The principal that a finished TLS handshake establishes. `None` leaves the principal to
    /// SASL.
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
