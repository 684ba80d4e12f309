//! The flags that name a quota's entity.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use penstock_core::access::{Entity, EntityType};

const CLIENTS: [&str; 4] = ["user", "default_user", "client_id", "default_client_id"];

#[derive(clap::Args)]
pub struct EntityFlags {
    /// A user, alone or with a client id
    #[arg(long, value_name = "NAME", conflicts_with = "default_user")]
    user: Option<String>,
    /// Each user that has no quota of its own
    #[arg(long)]
    default_user: bool,
    /// A client id, alone or with a user
    #[arg(long, value_name = "ID", conflicts_with = "default_client_id")]
    client_id: Option<String>,
    /// Each client id that has no quota of its own
    #[arg(long)]
    default_client_id: bool,
    /// An IP address
    #[arg(long, value_name = "ADDRESS", conflicts_with = "default_ip", conflicts_with_all = CLIENTS)]
    ip: Option<IpAddr>,
    /// Each address that has no quota of its own
    #[arg(long, conflicts_with_all = CLIENTS)]
    default_ip: bool,
}

impl EntityFlags {
    /// The entity that the flags name, which is empty if no flag was given.
    pub fn filter(&self) -> Entity {
        let parts = [
            (EntityType::User, self.user.clone(), self.default_user),
            (EntityType::ClientId, self.client_id.clone(), self.default_client_id),
            (EntityType::Address, self.ip.map(|ip| ip.to_canonical().to_string()), self.default_ip),
        ];
        let given = parts.into_iter().filter(|(_, name, is_default)| name.is_some() || *is_default);
        Entity(given.map(|(party, name, _)| (party, name)).collect())
    }

    pub fn entity(&self) -> Result<Entity> {
        let entity = self.filter();
        ensure!(
            !entity.0.is_empty(),
            "say whom it is for, with --user, --client-id, --ip or one of their defaults"
        );
        Ok(entity)
    }
}
