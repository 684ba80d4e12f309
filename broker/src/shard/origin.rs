//! Who is at the other end of a connection.

use std::net::IpAddr;
use std::rc::Rc;

/// A longer client id is cut short, since it is stored with each member of a group.
const MAX_CLIENT_ID_BYTES: usize = 1024;

pub(crate) struct Origin {
    pub address: IpAddr,
    /// As the latest request gave it.
    pub client_id: Box<[u8]>,
}

impl Origin {
    pub fn new(address: IpAddr) -> Rc<Self> {
        Rc::new(Self { address: address.to_canonical(), client_id: Box::default() })
    }

    /// Takes the client id from a request's header. It seldom changes.
    pub fn note(self: &mut Rc<Self>, frame: &[u8]) {
        let Some((&[.., high, low], rest)) = frame.split_first_chunk::<10>() else { return };
        let size = (i16::from_be_bytes([high, low]).max(0) as usize).min(MAX_CLIENT_ID_BYTES);
        if let Some(client_id) = rest.get(..size).filter(|id| **id != *self.client_id) {
            *self = Rc::new(Self { address: self.address, client_id: client_id.into() });
        }
    }
}
