"""Builds record batches field by field, valid or not, and takes stored ones apart."""

import gzip
import struct
import time
from collections import namedtuple

import cramjam
from crc32c import crc32c

from messages import read_bytes, read_uvarint
from wire import Reply, pack, varint

XERIAL_HEADER = b"\x82SNAPPY\0" + pack("ii", 1, 1)
LOG_APPEND_TIME = 0x08
CONTROL = 0x20
HEADER_BYTES = 61

Record = namedtuple("Record", "offset timestamp value")
Batch = namedtuple("Batch", "offset epoch attributes max_timestamp records raw")


def xerial_block(plain):
    block = bytes(cramjam.snappy.compress_raw(plain))
    return pack("i", len(block)) + block


def xerial(plain):
    blocks = (xerial_block(plain[at : at + 32768]) for at in range(0, len(plain), 32768))
    return XERIAL_HEADER + b"".join(blocks)


def lz4_frame(plain):
    """Compresses with independent blocks, because Java reads no other kind of LZ4 frame."""
    compressor = cramjam.lz4.Compressor(content_checksum=False, block_linked=False)
    compressor.compress(plain)
    return compressor.finish()


# Maps a codec's name to its code in a batch's attributes and its compression function.
CODECS = {
    "none": (0, bytes),
    "gzip": (1, gzip.compress),
    "snappy": (2, cramjam.snappy.compress_raw),
    "xerial": (2, xerial),
    "lz4": (3, lz4_frame),
    "zstd": (4, cramjam.zstd.compress),
}


def now_ms():
    return int(time.time() * 1000)


def record(value, offset_delta=0, time_delta=0, key=None):
    fields = b"\0" + varint(time_delta) + varint(offset_delta)
    fields += varint(-1) if key is None else varint(len(key)) + key
    fields += varint(len(value)) + value + b"\0"
    return varint(len(fields)) + fields


def with_header(body, count, attributes=0, times=None, magic=2, sender=(-1, -1, -1)):
    """Puts a header with a valid CRC before `body`. `times` is (first, max) timestamp."""
    times = times or (now_ms(),) * 2
    checked = pack("hiqqqhii", attributes, count - 1, *times, *sender, count) + body
    return pack("qiibI", 0, len(checked) + 9, -1, magic, crc32c(checked)) + checked


def compressed(plain, count, codec, **header):
    code, compress = CODECS[codec]
    return with_header(bytes(compress(plain)), count, code, **header)


def build(values, codec="none", stamps=None, max_timestamp=None, **header):
    stamps = stamps or [now_ms()] * len(values)
    plain = b"".join(record(v, n, stamps[n] - stamps[0]) for n, v in enumerate(values))
    times = stamps[0], max_timestamp or max(stamps)
    return compressed(plain, len(values), codec, times=times, **header)


def unsnappy(body):
    if not body.startswith(XERIAL_HEADER):
        return cramjam.snappy.decompress_raw(body)
    blocks, plain = Reply(body[len(XERIAL_HEADER) :]), b""
    while blocks.at < len(blocks.data):
        plain += bytes(cramjam.snappy.decompress_raw(blocks.sized("i")))
    return plain


DECOMPRESS = [bytes, gzip.decompress, unsnappy, cramjam.lz4.decompress, cramjam.zstd.decompress]


def read_varint(reply):
    n = read_uvarint(reply)
    return n >> 1 ^ -(n & 1)


def parse_batch(raw):
    header = struct.unpack_from(">q4xixIh4xqq14xi", raw)
    offset, epoch, crc, attributes, first_time, max_time, count = header
    assert crc == crc32c(raw[21:]), f"the checksum of the batch at offset {offset}"
    plain, records = Reply(bytes(DECOMPRESS[attributes & 7](raw[HEADER_BYTES:]))), []
    for _ in range(count):
        fields = Reply(read_bytes(plain, read_varint(plain))[1:])
        time_delta, offset_delta = read_varint(fields), read_varint(fields)
        _key, value = (read_bytes(fields, max(read_varint(fields), 0)) for _ in range(2))
        stamp = max_time if attributes & LOG_APPEND_TIME else first_time + time_delta
        records.append(Record(offset + offset_delta, stamp, value))
    return Batch(offset, epoch, attributes, max_time, records, raw)


def parse(log):
    """Parses the whole batches in `log` and verifies their CRCs. A partial last one is ignored."""
    at, found = 0, []
    while (end := at + 12 + int.from_bytes(log[at + 8 : at + 12], "big")) <= len(log):
        found.append(parse_batch(log[at:end]))
        at = end
    return found


def values_in(log):
    return [record.value for batch in parse(log) for record in batch.records]
