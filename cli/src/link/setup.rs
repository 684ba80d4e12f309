//! `penstock link create` and `alter`.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use penstock_client::{Client, parse_address};
use penstock_core::Endpoint;
use penstock_core::link_messages::LinkAction;
use penstock_core::metadata::{LinkOptions, LinkSource, Overrides};

use super::change;
use crate::command_config::{read_properties, security_of};
use crate::numbers::parse_throttle;
use crate::output::Output;

#[derive(clap::Args)]
pub struct CreateArgs {
    name: String,
    /// Any brokers of the source, separated by commas
    #[arg(long, required = true, value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_address)]
    from: Vec<Endpoint>,
    /// Kafka client properties for the source's TLS and SASL. They are stored in the cluster, with the
    /// contents of the stores that they name
    #[arg(long, value_name = "FILE")]
    from_config: Option<PathBuf>,
    /// The topics to copy, now and as they appear. The regex must match a whole name
    #[arg(long, value_name = "REGEX", default_value = ".*")]
    topics: String,
    /// The groups whose offsets to copy
    #[arg(long, value_name = "REGEX", default_value = ".*")]
    groups: String,
    /// Copy the ACLs on those topics and groups, and on transactional ids
    #[arg(long)]
    acls: bool,
    /// Copy at most this fast, over all brokers, such as 50MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_throttle)]
    throttle: Option<NonZeroU64>,
    /// Make this cluster the standby of a former standby. The topics that were promoted there become
    /// read-only here, and lose the records that were never copied
    #[arg(long)]
    reverse: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct AlterArgs {
    name: String,
    /// Other addresses of the same source. The stored credentials never go to a new address, so give
    /// --from-config too if the source needs any
    #[arg(long, group = "change", value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_address)]
    from: Vec<Endpoint>,
    /// New properties for the source's TLS and SASL
    #[arg(long, group = "change", value_name = "FILE")]
    from_config: Option<PathBuf>,
    /// Which further topics to copy. Those that are linked stay so
    #[arg(long, group = "change", value_name = "REGEX")]
    topics: Option<String>,
    /// The groups whose offsets to copy
    #[arg(long, group = "change", value_name = "REGEX")]
    groups: Option<String>,
    /// Whether to copy ACLs
    #[arg(long, group = "change", value_name = "BOOL")]
    acls: Option<bool>,
    /// Copy at most this fast, over all brokers, such as 50MB/s
    #[arg(long, group = "change", value_name = "RATE", value_parser = parse_throttle)]
    throttle: Option<NonZeroU64>,
    /// Copy at full speed
    #[arg(long, group = "change", conflicts_with = "throttle")]
    no_throttle: bool,
}

fn security(path: &Path) -> Result<Overrides> {
    let (outgoing, mut properties) = security_of(&read_properties(path, "--from-config")?, path)?;
    let inlined = outgoing
        .tls
        .iter()
        .try_for_each(|tls| penstock_security::inline_stores(tls, &mut properties));
    inlined.map_err(|problem| anyhow!("{}: {problem}", path.display()))?;
    Ok(properties)
}

fn source(bootstrap: Vec<Endpoint>, config: Option<PathBuf>) -> Result<LinkSource> {
    let security = config.as_deref().map(security).transpose()?.unwrap_or_default();
    Ok(LinkSource { bootstrap, security, ..LinkSource::default() })
}

pub fn create(args: CreateArgs, client: &mut Client, output: Output) -> Result<()> {
    let CreateArgs { name, from, from_config, topics, groups, acls, throttle, reverse } = args;
    let options = LinkOptions { topics, groups, copies_acls: acls, reverses: reverse, throttle };
    change(
        &name,
        LinkAction::Create(source(from, from_config)?, options),
        "Created",
        client,
        output,
    )
}

pub fn alter(args: AlterArgs, client: &mut Client, output: Output) -> Result<()> {
    let link = client.link_status(&args.name)?.link;
    let options = LinkOptions {
        topics: args.topics.unwrap_or(link.options.topics),
        groups: args.groups.unwrap_or(link.options.groups),
        copies_acls: args.acls.unwrap_or(link.options.copies_acls),
        throttle: args.throttle.or(link.options.throttle).filter(|_| !args.no_throttle),
        ..link.options
    };
    let is_new = !args.from.is_empty() || args.from_config.is_some();
    let bootstrap = if args.from.is_empty() { link.bootstrap } else { args.from };
    let source = is_new.then(|| source(bootstrap, args.from_config)).transpose()?;
    change(&args.name, LinkAction::Alter(source, options), "Changed", client, output)
}
