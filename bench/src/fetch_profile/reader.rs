//! Reads the backlog from its start as cheaply as a client can: into one buffer, and looking only
//! at each batch's header.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use penstock_core::Endpoint;
use penstock_core::batch::Header;
use penstock_protocol::{encode_request, frame, text};

use super::broker::TOPIC;

pub(super) const CLIENT_ID: &str = "penstock-profile";
pub(super) const FETCH_BYTES: usize = 1 << 20;
const VERSION: i16 = 4;
/// The positions of the error code and of the records in a one-partition response of `VERSION`.
const ERROR_AT: usize = 22 + TOPIC.len();
const RECORDS_AT: usize = ERROR_AT + 26;
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Reader {
    stream: TcpStream,
    buffer: Vec<u8>,
    pub offset: i64,
}

impl Reader {
    pub fn connect(address: &Endpoint) -> Result<Self> {
        let connect = || {
            let stream = TcpStream::connect((&*address.host, address.port))?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream)
        };
        let stream = connect().context("cannot reach the profile's broker")?;
        Ok(Self { stream, buffer: vec![0; RECORDS_AT + FETCH_BYTES], offset: 0 })
    }

    /// Fetches once, and returns how many bytes of whole batches arrived.
    pub fn fetch(&mut self) -> Result<u64> {
        let size = self.exchange().context("cannot fetch from the profile's broker")?;
        let (code, offset) = ((&self.buffer[ERROR_AT..]).get_i16(), self.offset);
        let mut rest = &self.buffer[RECORDS_AT..size];
        while let Some(header) = Header::read(rest)?.filter(|header| header.size() <= rest.len()) {
            (self.offset, rest) = (header.next_offset().0, &rest[header.size()..]);
        }
        let has_moved = self.offset > offset;
        ensure!(has_moved, "the broker returned no records at offset {offset} (error code {code})");
        Ok((size - RECORDS_AT - rest.len()) as u64)
    }

    fn exchange(&mut self) -> Result<usize> {
        let partition = FetchPartition::default().with_fetch_offset(self.offset);
        let topic = FetchTopic::default()
            .with_topic(text(TOPIC).into())
            .with_partitions(vec![partition.with_partition_max_bytes(FETCH_BYTES as i32)]);
        let request = FetchRequest::default().with_topics(vec![topic]);
        self.stream.write_all(&encode_request(&request, VERSION, 0, CLIENT_ID)?)?;
        // `frame::read` would allocate a buffer for each response.
        let mut prefix = [0; frame::PREFIX_BYTES];
        self.stream.read_exact(&mut prefix)?;
        let size = frame::size(&prefix).expect("the prefix is whole") - prefix.len();
        ensure!((RECORDS_AT..=self.buffer.len()).contains(&size), "its response has {size} bytes");
        self.stream.read_exact(&mut self.buffer[..size])?;
        Ok(size)
    }
}
