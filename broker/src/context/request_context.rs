//! Who sends a connection's requests: the principal, the address and the client id.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use penstock_core::access::{ANONYMOUS, Subject};

use crate::node::Node;

/// A longer client id is cut short, since it is stored with each member of a group.
const MAX_CLIENT_ID_BYTES: usize = 1024;
const MAX_SOFTWARE_BYTES: usize = 128;

#[derive(Clone)]
pub(crate) struct RequestContext {
    pub address: IpAddr,
    pub port: u16,
    /// The name and version of the client's software, if ApiVersions gave them.
    pub software: Option<Arc<[String; 2]>>,
    /// The client id of the latest request.
    pub client_id: Box<[u8]>,
    /// For example `User:alice`.
    pub principal: Arc<str>,
    /// True if ACLs are off, or the principal is a super user.
    pub may_do_anything: bool,
}

impl RequestContext {
    pub fn new(peer: SocketAddr, node: &Node) -> Rc<Self> {
        let (address, port) = (peer.ip().to_canonical(), peer.port());
        let (software, client_id, principal) = Default::default();
        Self { address, port, software, client_id, principal, may_do_anything: false }
            .with_principal(ANONYMOUS, node)
    }

    pub fn with_principal(&self, principal: &str, node: &Node) -> Rc<Self> {
        let authorizer = node.config.security.authorizer.as_ref();
        let may_do_anything = authorizer.is_none_or(|it| it.super_users.contains(principal));
        Rc::new(Self { principal: principal.into(), may_do_anything, ..self.clone() })
    }

    pub fn with_software(&self, software: [&str; 2]) -> Rc<Self> {
        let software =
            software.map(|text| text[..text.floor_char_boundary(MAX_SOFTWARE_BYTES)].into());
        Rc::new(Self { software: Some(Arc::new(software)), ..self.clone() })
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject { principal: &self.principal, address: self.address }
    }

    /// Takes the client id from a request's header, and allocates only if that id has changed.
    pub fn update_client_id(self: &mut Rc<Self>, frame: &[u8]) {
        let Some((&[.., high, low], rest)) = frame.split_first_chunk::<10>() else { return };
        let size = (i16::from_be_bytes([high, low]).max(0) as usize).min(MAX_CLIENT_ID_BYTES);
        if let Some(client_id) = rest.get(..size).filter(|id| **id != *self.client_id) {
            *self = Rc::new(Self { client_id: client_id.into(), ..Self::clone(self) });
        }
    }
}
