//! Tracks the leader of each partition. A separate thread fetches metadata, so that no worker
//! blocks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use penstock_client::{Client, Dialer, TopicPartition};
use penstock_core::Endpoint;

/// The metadata timeout is short, so that a frozen broker is soon skipped.
const TIMEOUT: Duration = Duration::from_secs(3);
const LEAST_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Routes {
    pub version: u64,
    pub addresses: BTreeMap<i32, Endpoint>,
    /// Leader ids by topic and partition. A leaderless partition keeps its last leader, whose error
    /// response then explains the failure.
    pub leaders: Vec<Vec<i32>>,
}

pub(super) struct Router {
    latest: Arc<Latest>,
    refresh_requests: SyncSender<()>,
}

struct Latest {
    version: AtomicU64,
    routes: Mutex<Arc<Routes>>,
}

impl Routes {
    fn update(&mut self, client: &mut Client, topics: &[String]) -> Result<()> {
        let names: Vec<_> = topics.iter().map(String::as_str).collect();
        let metadata = client.metadata(Some(&names))?;
        self.addresses.extend(metadata.brokers.iter().map(|it| (it.id.0, it.address.clone())));
        for (name, leaders) in topics.iter().zip(&mut self.leaders) {
            for (index, leader) in (0..).zip(leaders) {
                let found = metadata.partition(&TopicPartition::new(name, index));
                *leader = found.and_then(|found| found.leader).map_or(*leader, |id| id.0);
            }
        }
        Ok(())
    }
}

impl Router {
    pub fn start(client: &mut Client, topics: &[String], partitions: u32) -> Result<Self> {
        let leaders = vec![vec![-1; partitions as usize]; topics.len()];
        let mut routes = Routes { version: 0, addresses: BTreeMap::new(), leaders };
        routes.update(client, topics)?;
        let latest = Arc::new(Latest { version: 0.into(), routes: Arc::new(routes).into() });
        let (refresh_requests, requested) = mpsc::sync_channel(1);
        let (shared, topics, dialer) = (latest.clone(), topics.to_vec(), client.dialer().clone());
        let refresh = move || {
            let mut client = None;
            while requested.recv().is_ok() {
                // After a failure the routes stay stale, so a worker will request another refresh.
                client = shared.refresh(client, &dialer, &topics).ok();
                std::thread::sleep(LEAST_INTERVAL);
            }
        };
        let thread = std::thread::Builder::new().name("router".into());
        thread.spawn(refresh).context("cannot start a thread")?;
        Ok(Self { latest, refresh_requests })
    }

    /// Asks for a metadata refresh, unless one is already pending.
    pub fn request_refresh(&self) {
        let _ = self.refresh_requests.try_send(());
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
        new.update(&mut client, topics)?;
        if new != *old {
            new.version += 1;
            *self.routes.lock().expect("no holder panics") = Arc::new(new);
            self.version.fetch_add(1, Ordering::Release);
        }
        Ok(client)
    }
}
