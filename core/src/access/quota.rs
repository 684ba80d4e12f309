//! Rate limits, by user, client id or address.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EntityType {
    User,
    ClientId,
    Address,
}

/// The clients that a quota applies to. A part without a name is the default for its type.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Entity(pub BTreeMap<EntityType, Option<String>>);

/// The type of a quota. Every quota is a rate per second, on each broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum QuotaType {
    ProducedBytes,
    FetchedBytes,
    Connections,
    /// Percent of one shard's time. This type and the next need feature level 2.
    RequestTime,
    /// Partitions created or deleted.
    Mutations,
}

/// Each entity's limits, as [`QuotaType::stored`] gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quotas(pub OrdMap<Entity, BTreeMap<QuotaType, u64>>);

impl EntityType {
    pub const ALL: [Self; 3] = [Self::User, Self::ClientId, Self::Address];

    pub fn name(self) -> &'static str {
        ["user", "client-id", "ip"][self as usize]
    }
}

impl QuotaType {
    pub const ALL: [Self; 5] = [
        Self::ProducedBytes,
        Self::FetchedBytes,
        Self::Connections,
        Self::RequestTime,
        Self::Mutations,
    ];

    pub fn name(self) -> &'static str {
        [
            "producer_byte_rate",
            "consumer_byte_rate",
            "connection_creation_rate",
            "request_percentage",
            "controller_mutation_rate",
        ][self as usize]
    }

    /// Whether a limit may have a fraction. Such a limit is stored as the bits of an `f64`.
    pub fn is_fractional(self) -> bool {
        matches!(self, Self::RequestTime | Self::Mutations)
    }

    pub fn stored(self, value: f64) -> u64 {
        if self.is_fractional() { value.to_bits() } else { value as u64 }
    }

    pub fn value(self, stored: u64) -> f64 {
        if self.is_fractional() { f64::from_bits(stored) } else { stored as f64 }
    }
}

impl fmt::Display for Entity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|(party, name)| match name {
            Some(name) => format!("{} {name:?}", party.name()),
            None => format!("the default {}", party.name()),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(" with "))
    }
}

impl Quotas {
    pub(super) fn set(&mut self, entity: Entity, rate: QuotaType, limit: Option<u64>) {
        let mut limits = self.0.remove(&entity).unwrap_or_default();
        limits.remove(&rate);
        limits.extend(limit.map(|limit| (rate, limit)));
        self.0.extend((!limits.is_empty()).then_some((entity, limits)));
    }

    /// Returns a client's quota, and the entity that shares it. The user takes precedence over the
    /// client id. For each, an exact name precedes the default, which precedes no entry.
    pub fn of_client(&self, rate: QuotaType, user: &str, client_id: &str) -> Option<(Entity, u64)> {
        let choices = |party, name| [Some((party, name, true)), Some((party, name, false)), None];
        let mut levels = choices(EntityType::User, user)
            .into_iter()
            .flat_map(|user| choices(EntityType::ClientId, client_id).map(|client| [user, client]));
        levels.find_map(|level| {
            let entity = |always_named: bool| {
                let part = |(party, name, is_named): (_, &str, bool)| {
                    (party, (is_named || always_named).then(|| name.into()))
                };
                Entity(level.into_iter().flatten().map(part).collect())
            };
            let limit = *self.0.get(&entity(false))?.get(&rate)?;
            Some((entity(true), limit))
        })
    }

    /// How many connections a second an address may open.
    pub fn of_address(&self, address: IpAddr) -> Option<u64> {
        let limit = |name| {
            self.0.get(&Entity([(EntityType::Address, name)].into()))?.get(&QuotaType::Connections)
        };
        limit(Some(address.to_string())).or_else(|| limit(None)).copied()
    }
}
