//! Which broker leads each partition. A thread of its own asks the cluster, so no worker blocks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use penstock_client::{Client, Dialer, Metadata, TopicPartition};
use penstock_core::Endpoint;

/// Short, so that a frozen broker is soon passed over.
const TIMEOUT: Duration = Duration::from_secs(3);
const LEAST_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Routes {
    pub version: u64,
    addresses: BTreeMap<i32, Endpoint>,
    /// By topic and partition. One without a leader keeps its last, whose answer then says why.
    pub leaders: Vec<Vec<i32>>,
}

pub(super) struct Router {
    latest: Arc<Latest>,
    doubts: SyncSender<()>,
}

struct Latest {
    version: AtomicU64,
    routes: Mutex<Arc<Routes>>,
}

impl Routes {
    pub fn address(&self, node: i32) -> Option<&Endpoint> {
        self.addresses.get(&node)
    }

    fn update(&mut self, metadata: &Metadata, topics: &[String]) {
        self.addresses.extend(metadata.brokers.iter().map(|it| (it.id.0, it.address.clone())));
        for (name, leaders) in topics.iter().zip(&mut self.leaders) {
            for (index, leader) in (0..).zip(leaders) {
                let found = metadata.partition(&TopicPartition::new(name, index));
                *leader = found.and_then(|found| found.leader).map_or(*leader, |id| id.0);
            }
        }
    }
}

impl Router {
    pub fn start(client: &mut Client, topics: &[String], partitions: u32) -> Result<Self> {
        let leaders = vec![vec![-1; partitions as usize]; topics.len()];
        let mut routes = Routes { version: 0, addresses: BTreeMap::new(), leaders };
        routes.update(&client.metadata(Some(&names(topics)))?, topics);
        let latest = Arc::new(Latest { version: 0.into(), routes: Arc::new(routes).into() });
        let (doubts, doubted) = mpsc::sync_channel(1);
        let (shared, topics, dialer) = (latest.clone(), topics.to_vec(), client.dialer().clone());
        let refresh = move || {
            let mut client = None;
            while doubted.recv().is_ok() {
                // A failure leaves the routes wrong, so a worker will doubt them again.
                client = shared.refresh(client, &dialer, &topics).ok();
                std::thread::sleep(LEAST_INTERVAL);
            }
        };
        let thread = std::thread::Builder::new().name("router".into());
        thread.spawn(refresh).context("cannot start a thread")?;
        Ok(Self { latest, doubts })
    }

    /// Asks for a refresh, unless one is waiting already.
    pub fn doubt(&self) {
        let _ = self.doubts.try_send(());
    }

    pub fn routes(&self) -> Arc<Routes> {
        self.latest.routes()
    }

    pub fn version(&self) -> u64 {
        self.latest.version.load(Ordering::Acquire)
    }
}

impl Latest {
    fn routes(&self) -> Arc<Routes> {
        self.routes.lock().expect("no holder panics").clone()
    }

    fn refresh(
        &self,
        client: Option<Client>,
        dialer: &Dialer,
        topics: &[String],
    ) -> Result<Client> {
        let old = self.routes();
        let addresses = Vec::from_iter(old.addresses.values().cloned());
        let connect = || Client::connect_with(&addresses, dialer.clone(), TIMEOUT);
        let mut client = client.map_or_else(connect, Ok)?;
        let mut new = Routes::clone(&old);
        new.update(&client.metadata(Some(&names(topics)))?, topics);
        if new != *old {
            new.version += 1;
            *self.routes.lock().expect("no holder panics") = Arc::new(new);
            self.version.fetch_add(1, Ordering::Release);
        }
        Ok(client)
    }
}

fn names(topics: &[String]) -> Vec<&str> {
    topics.iter().map(String::as_str).collect()
}
