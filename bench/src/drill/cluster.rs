//! The drills' cluster: three brokers behind proxies, and a controller that no fault touches, unless
//! the drill needs the brokers to be the voters.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use penstock_client::{Client, Error, Partition, TopicPartition};
use penstock_core::Endpoint;
use penstock_host::local_cluster::properties;

use super::proxy::Proxy;
use crate::temp_cluster::{TempCluster, free_addresses};

pub(super) const BROKERS: usize = 3;
/// A timeout so long that a broker is fenced only when it dies, so a slow machine cannot change a
/// drill's result.
const NEVER_MS: &str = "600000";
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct DrillCluster {
    pub nodes: TempCluster,
    /// The proxy in front of each broker, in order of broker id.
    pub proxies: Vec<Proxy>,
}

impl DrillCluster {
    pub fn start(dir: &Path, broker_settings: &[(&str, &str)], brokers_vote: bool) -> Result<Self> {
        let mut addresses = free_addresses(3 * BROKERS)?;
        let mut controllers = addresses.split_off(2 * BROKERS);
        let voter_ids = if brokers_vote { 1..=BROKERS } else { BROKERS + 1..=BROKERS + 1 };
        let voters = voter_ids.zip(&controllers).map(|(id, address)| format!("{id}@{address}"));
        let common = properties([
            ("controller.quorum.voters", &Vec::from_iter(voters).join(",")),
            (
                "listener.security.protocol.map",
                "CLIENT:PLAINTEXT,PEER:PLAINTEXT,CONTROLLER:PLAINTEXT",
            ),
            ("controller.listener.names", "CONTROLLER"),
            ("inter.broker.listener.name", "PEER"),
            ("num.shards", "1"),
            ("broker.session.timeout.ms", NEVER_MS),
            ("replica.lag.time.max.ms", NEVER_MS),
            ("replica.fetch.backoff.ms", "100"),
            ("auto.leader.rebalance.enable", "false"),
        ]);
        let mut cluster = Self { nodes: TempCluster::empty(dir)?, proxies: Vec::new() };
        for [clients, peers] in addresses.as_chunks().0 {
            let proxy = Proxy::to(clients.clone())?;
            let (mut roles, mut listeners) =
                ("broker", format!("CLIENT://{clients},PEER://{peers}"));
            if brokers_vote {
                roles = "broker,controller";
                listeners += &format!(",CONTROLLER://{}", controllers.remove(0));
            }
            let own = properties([
                ("process.roles", roles),
                ("listeners", &listeners),
                ("advertised.listeners", &format!("CLIENT://{},PEER://{peers}", proxy.address)),
            ]);
            cluster.nodes.add([common.clone(), own].concat(), None);
            cluster.proxies.push(proxy);
            let id = cluster.proxies.len();
            for (key, value) in broker_settings {
                cluster.nodes.set(id, key, &value.replace("{id}", &id.to_string()));
            }
        }
        if !brokers_vote {
            let listener = format!("CONTROLLER://{}", controllers[0]);
            let own = properties([("process.roles", "controller"), ("listeners", &listener)]);
            cluster.nodes.add([common, own].concat(), None);
            cluster.nodes.start(&[BROKERS + 1])?;
        }
        cluster.nodes.start(&Vec::from_iter(1..=BROKERS))?;
        Ok(cluster)
    }

    /// Connects a client, and waits until every broker has registered.
    pub fn client(&self) -> Result<Client> {
        let bootstrap: Vec<Endpoint> = self.proxies.iter().map(|it| it.address.clone()).collect();
        let mut client = Client::connect(&bootstrap, TIMEOUT)?;
        crate::topics::await_brokers(&mut client, BROKERS)?;
        Ok(client)
    }

    /// A partition as one broker sees it.
    pub fn view(&self, broker: usize, partition: &TopicPartition) -> Result<Partition> {
        let address = std::slice::from_ref(&self.proxies[broker - 1].address);
        let metadata = Client::connect(address, TIMEOUT)?.metadata(Some(&[&partition.topic]))?;
        let found = metadata.partition(partition).cloned();
        Ok(found.ok_or_else(|| Error::NoSuchTopic(partition.topic.clone()))?)
    }
}
