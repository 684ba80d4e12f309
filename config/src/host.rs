//! The I/O that loading settings needs, which the caller supplies.

use std::io;
use std::net::IpAddr;
use std::path::Path;

pub trait Host {
    /// The host name to advertise for a listener that has no host of its own.
    fn name(&self) -> String;

    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>>;
}

/// A host of the given name that has no files and resolves no names.
pub struct Isolated(pub &'static str);

impl Host for Isolated {
    fn name(&self) -> String {
        self.0.into()
    }

    fn read(&self, _: &Path) -> io::Result<Vec<u8>> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn addresses(&self, _: &str) -> io::Result<Vec<IpAddr>> {
        Err(io::ErrorKind::NotFound.into())
    }
}
