//! Who is at the other end of a connection.

use std::net::IpAddr;
use std::rc::Rc;

use penstock_core::access::{ANONYMOUS, Subject};

use crate::Node;

/// A longer client id is cut short, since it is stored with each member of a group.
const MAX_CLIENT_ID_BYTES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Origin {
    pub address: IpAddr,
    /// As the latest request gave it.
    pub client_id: Box<[u8]>,
    /// As in `User:alice`.
    pub principal: Rc<str>,
    /// ACLs are off, or it is a super user.
    pub may_do_anything: bool,
}

impl Origin {
    pub fn new(address: IpAddr, node: &Node) -> Rc<Self> {
        let (address, client_id, principal) =
            (address.to_canonical(), Box::default(), Rc::default());
        Self { address, client_id, principal, may_do_anything: false }.known_as(ANONYMOUS, node)
    }

    pub fn known_as(&self, principal: &str, node: &Node) -> Rc<Self> {
        let authorizer = node.config.security.authorizer.as_ref();
        let may_do_anything = authorizer.is_none_or(|it| it.super_users.contains(principal));
        Rc::new(Self { principal: principal.into(), may_do_anything, ..self.clone() })
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject { principal: &self.principal, address: self.address }
    }

    /// Takes the client id from a request's header. It seldom changes.
    pub fn note(self: &mut Rc<Self>, frame: &[u8]) {
        let Some((&[.., high, low], rest)) = frame.split_first_chunk::<10>() else { return };
        let size = (i16::from_be_bytes([high, low]).max(0) as usize).min(MAX_CLIENT_ID_BYTES);
        if let Some(client_id) = rest.get(..size).filter(|id| **id != *self.client_id) {
            *self = Rc::new(Self { client_id: client_id.into(), ..Self::clone(self) });
        }
    }
}
