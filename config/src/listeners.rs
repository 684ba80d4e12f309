//! Reads a node's listeners and their advertised addresses.

use std::cell::OnceCell;

use super::security::ListenerSettings;
use super::setting::{Conflict, Values};
use super::syntax::{controller_names, parse_listeners};
use super::{Endpoint, Host, Incoming, Overrides};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// The listener's name, in upper case.
    pub name: String,
    /// The address to bind. An empty host means every interface.
    pub bind: Endpoint,
    /// The advertised address, which always has a host that others can connect to.
    pub advertised: Endpoint,
    pub is_controller: bool,
    pub security: Incoming,
}

fn named(values: &impl Values, key: &'static str) -> Result<Vec<(String, Endpoint)>, Conflict> {
    let list = parse_listeners(&values.get::<String>(key)).unwrap_or_default();
    for (i, (name, _)) in list.iter().enumerate() {
        if list[..i].iter().any(|(earlier, _)| earlier == name) {
            return Err((key, format!("{key} names {name} twice: each needs a name of its own")));
        }
    }
    Ok(list)
}

/// Reads the listeners. `set` holds the settings as given, including secrets.
pub(super) fn read(
    values: &impl Values,
    set: &Overrides,
    host: &dyn Host,
) -> Result<Vec<Listener>, Conflict> {
    const KEY: &str = "advertised.listeners";
    let (bound, advertised) = (named(values, "listeners")?, named(values, KEY)?);
    let controller_names = controller_names(values);
    for (name, endpoint) in &advertised {
        if !bound.iter().any(|(other, _)| other == name) && !controller_names.contains(name) {
            return Err((KEY, format!("{KEY} names {name}, which is not in listeners")));
        }
        if endpoint.is_wildcard() && !endpoint.host.is_empty() {
            let fix = "give a name or address that reaches this node";
            return Err((KEY, format!("{KEY} has {endpoint}, which nobody can connect to: {fix}")));
        }
    }
    let host_name = OnceCell::new();
    let listener = |(name, bind): (String, Endpoint)| {
        let given = advertised.iter().find(|(other, _)| *other == name);
        let mut advertised = given.map_or(&bind, |(_, endpoint)| endpoint).clone();
        if advertised.is_wildcard() {
            advertised.host = host_name.get_or_init(|| host.name()).clone();
        }
        let security = ListenerSettings::new("listeners", &name, values, set)?.incoming()?;
        let is_controller = controller_names.contains(&name);
        Ok(Listener { name, bind, advertised, is_controller, security })
    };
    bound.into_iter().map(listener).collect()
}
