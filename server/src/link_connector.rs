//! Connects cluster links to their sources, with the TLS and SASL settings that each link has.

use penstock_client::links::KafkaSource;
use penstock_config::Outgoing;
use penstock_core::metadata::LinkSource;
use penstock_link::{Connector, Result, Source};
use penstock_security::Dialer;

pub(crate) struct LinkConnector;

impl Connector for LinkConnector {
    fn connect(&self, source: &LinkSource) -> Result<Box<dyn Source>> {
        let dialer = Dialer::new(&Outgoing::for_link(&source.security)?)?;
        Ok(Box::new(KafkaSource::connect(source, dialer)?))
    }
}
