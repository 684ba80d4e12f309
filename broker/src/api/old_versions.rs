//! Versions that Kafka 4 removed and the codec lacks, but that clients in use still send: sarama
//! does unless told otherwise. Each request is rewritten as the oldest version that the codec has,
//! and its response is rewritten back.

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

/// The pattern type that every ACL had before there were others.
const LITERAL: &[u8] = &[3];
const DEFAULT_CONFIG: u8 = 5;
const TOPIC_CONFIG: u8 = 1;
const TOPIC_RESOURCE: u8 = 2;

/// Rewrites the start of a body. The rest is copied.
type Rewrite = fn(&mut Rewriter) -> Option<()>;

#[derive(Debug)]
pub(crate) struct OldVersion {
    key: ApiKey,
    version: i16,
    request: Rewrite,
    response: Rewrite,
}

const fn old(key: ApiKey, version: i16, request: Rewrite, response: Rewrite) -> OldVersion {
    OldVersion { key, version, request, response }
}

const ALL: &[OldVersion] = &[
    old(ApiKey::ListOffsets, 0, list_offsets, offsets_listed),
    old(ApiKey::OffsetCommit, 1, offset_commit, same),
    old(ApiKey::CreateTopics, 0, create_topics, topics_created),
    old(ApiKey::CreateTopics, 1, same, drop_throttle_time),
    old(ApiKey::DeleteTopics, 0, same, drop_throttle_time),
    old(ApiKey::DescribeAcls, 0, acl, acls_described),
    old(ApiKey::CreateAcls, 0, acls, same),
    old(ApiKey::DeleteAcls, 0, acls, acls_deleted),
    old(ApiKey::DescribeConfigs, 0, describe_configs, configs_described),
    old(ApiKey::AlterReplicaLogDirs, 0, same, same),
    old(ApiKey::DescribeLogDirs, 0, same, same),
];

pub(super) fn find(key: i16, version: i16) -> Option<&'static OldVersion> {
    ALL.iter().find(|old| (old.key as i16, old.version) == (key, version))
}

/// The oldest version that is served of an API, given the oldest that the codec has.
pub(super) const fn oldest(key: i16, of_codec: i16) -> i16 {
    let mut rest = ALL;
    while let [first, later @ ..] = rest {
        if first.key as i16 == key {
            return first.version;
        }
        rest = later;
    }
    of_codec
}

impl OldVersion {
    /// `None` if the body is cut short.
    pub(super) fn request(&self, body: &[u8]) -> Option<Bytes> {
        let mut rewriter = Rewriter { from: body, to: Vec::new() };
        (self.request)(&mut rewriter)?;
        Some(rewriter.finish().into())
    }

    /// Takes and gives a whole frame, which begins with its length and its correlation id.
    pub(super) fn response(&self, frame: &[u8]) -> Option<Bytes> {
        let mut rewriter = Rewriter { from: &frame[8..], to: frame[..8].into() };
        (self.response)(&mut rewriter)?;
        Some(penstock_protocol::frame::finish(rewriter.finish(), 0))
    }
}

struct Rewriter<'a> {
    from: &'a [u8],
    to: Vec<u8>,
}

impl Rewriter<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.from.split_off(..N)?.try_into().ok()
    }

    fn put(&mut self, bytes: &[u8]) -> Option<()> {
        self.to.extend_from_slice(bytes);
        Some(())
    }

    fn copy<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take().inspect(|bytes| self.to.extend_from_slice(bytes))
    }

    fn copy_text(&mut self) -> Option<()> {
        let size = i16::from_be_bytes(self.copy()?).max(0) as usize;
        let text = self.from.split_off(..size)?;
        self.put(text)
    }

    fn skip_text(&mut self) -> Option<()> {
        let size = i16::from_be_bytes(self.take()?).max(0) as usize;
        self.from.split_off(..size).map(drop)
    }

    /// Copies an array's length, and rewrites each item.
    fn each(&mut self, item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        (0..i32::from_be_bytes(self.copy()?)).try_for_each(|_| item(self))
    }

    /// Rewrites each partition in an array of topics.
    fn each_partition(&mut self, partition: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.each(|it| it.copy_text().and_then(|()| it.each(&partition)))
    }

    /// Copies an error code and its message.
    fn copy_error(&mut self) -> Option<()> {
        self.copy::<2>()?;
        self.copy_text()
    }

    fn finish(mut self) -> Vec<u8> {
        self.to.extend_from_slice(self.from);
        self.to
    }
}

fn same(_: &mut Rewriter) -> Option<()> {
    Some(())
}

/// Adds `validate_only`, as false.
fn create_topics(it: &mut Rewriter) -> Option<()> {
    it.each(|it| {
        it.copy_text()?;
        it.copy::<6>()?;
        it.each(|it| it.copy::<4>().and_then(|_| it.each(|it| it.copy::<4>().map(drop))))?;
        it.each(|it| it.copy_text().and_then(|()| it.copy_text()))
    })?;
    it.copy::<4>()?;
    it.put(&[0])
}

/// Adds `include_synonyms`, as false.
fn describe_configs(it: &mut Rewriter) -> Option<()> {
    it.each(|it| {
        it.copy::<1>()?;
        it.copy_text()?;
        it.each(Rewriter::copy_text)
    })?;
    it.put(&[0])
}

fn drop_throttle_time(it: &mut Rewriter) -> Option<()> {
    it.take::<4>().map(drop)
}

/// Drops how many offsets are wanted, since one is given.
fn list_offsets(it: &mut Rewriter) -> Option<()> {
    it.copy::<4>()?;
    it.each_partition(|it| it.copy::<12>().and_then(|_| it.take::<4>()).map(drop))
}

/// A list of offsets, empty for no match, stands in place of a timestamp and an offset.
fn offsets_listed(it: &mut Rewriter) -> Option<()> {
    it.each_partition(|it| {
        it.copy::<6>()?;
        it.take::<8>()?;
        match it.take::<8>()? {
            offset if i64::from_be_bytes(offset) < 0 => it.put(&0i32.to_be_bytes()),
            offset => it.put(&1i32.to_be_bytes()).and_then(|()| it.put(&offset)),
        }
    })
}

/// Adds the retention time, and drops each offset's timestamp.
fn offset_commit(it: &mut Rewriter) -> Option<()> {
    it.copy_text()?;
    it.copy::<4>()?;
    it.copy_text()?;
    it.put(&(-1i64).to_be_bytes())?;
    it.each_partition(|it| {
        it.copy::<12>()?;
        it.take::<8>()?;
        it.copy_text()
    })
}

/// Drops the throttle time and each error's message.
fn topics_created(it: &mut Rewriter) -> Option<()> {
    drop_throttle_time(it)?;
    it.each(|it| {
        it.copy_text()?;
        it.copy::<2>()?;
        it.skip_text()
    })
}

/// Copies an ACL's principal, host, operation and permission.
fn acl_rule(it: &mut Rewriter) -> Option<()> {
    it.copy_text()?;
    it.copy_text()?;
    it.copy::<2>().map(drop)
}

/// Adds the pattern type to an ACL or a filter.
fn acl(it: &mut Rewriter) -> Option<()> {
    it.copy::<1>()?;
    it.copy_text()?;
    it.put(LITERAL)?;
    acl_rule(it)
}

fn acls(it: &mut Rewriter) -> Option<()> {
    it.each(acl)
}

/// Copies a resource's type and name, and drops its pattern type.
fn acl_resource(it: &mut Rewriter) -> Option<()> {
    it.copy::<1>()?;
    it.copy_text()?;
    it.take::<1>().map(drop)
}

fn acls_described(it: &mut Rewriter) -> Option<()> {
    it.copy::<4>()?;
    it.copy_error()?;
    it.each(|it| acl_resource(it).and_then(|()| it.each(acl_rule)))
}

fn acls_deleted(it: &mut Rewriter) -> Option<()> {
    it.copy::<4>()?;
    it.each(|it| {
        it.copy_error()?;
        it.each(|it| {
            it.copy_error()?;
            acl_resource(it)?;
            acl_rule(it)
        })
    })
}

/// A flag for "default" stands in place of each source, and there are no synonyms. A topic's
/// setting is a default unless the topic itself has it.
fn configs_described(it: &mut Rewriter) -> Option<()> {
    it.copy::<4>()?;
    it.each(|it| {
        it.copy_error()?;
        let [resource] = it.copy()?;
        it.copy_text()?;
        it.each(|it| {
            it.copy_text()?;
            it.copy_text()?;
            let [read_only, source, is_sensitive] = it.take()?;
            let is_default = match resource {
                TOPIC_RESOURCE => source != TOPIC_CONFIG,
                _ => source == DEFAULT_CONFIG,
            };
            it.put(&[read_only, is_default.into(), is_sensitive])?;
            it.take::<4>().map(drop)
        })
    })
}
