"""Floods a node that has a cap on its memory with producer ids, across many partitions."""

import collections

import wire
from cluster import Cluster
from raw_client import MIB, RawClient
from wire import batch, pack, string

PARTITIONS = 1000
# A Produce v3 response has, for each partition, an index, an error code and two 64-bit numbers.
PARTITION_BYTES = 22


def measure(root, producers, cap_mib):
    """Has each producer write to every partition. Returns the responses' counts by error code."""
    cluster = Cluster(root, settings={"num.shards": 1})
    node = cluster.brokers[1]
    node.launcher = ["prlimit", f"--as={cap_mib * MIB}"]
    with cluster:
        topic, codes = cluster.create(PARTITIONS), collections.Counter()
        connection = wire.Connection(node)
        head = pack("hhii", -1, 1, 30_000, 1) + string(topic) + pack("i", PARTITIONS)

        def write_everywhere(producer, sequence):
            records = batch([b"x"], producer, 0, sequence)
            each = (pack("ii", index, len(records)) + records for index in range(PARTITIONS))
            answers = connection.call(0, 3, head + b"".join(each)).data[:-4]
            return answers[-PARTITIONS * PARTITION_BYTES :][5::PARTITION_BYTES]

        for producer in range(producers):
            codes.update(write_everywhere(producer, 0))
        assert set(write_everywhere(0, 1)) == {wire.NONE}, "a known producer goes on"
        RawClient(node).check_round_trip()
        print("\n", dict(codes), {"MiB": round(node.anonymous_mib)})
        return codes
