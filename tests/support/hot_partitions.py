"""Idempotent traffic on partitions that all begin on one shard."""

import itertools

from confluent_kafka import Producer

import clients
from monitoring import Scrape

PARTITIONS = 16
# A new topic's partitions alternate between two shards.
HOT = range(0, PARTITIONS, 2)


class HotPartitions:
    def __init__(self, cluster, topic, producers=2, **settings):
        self.cluster, self.topic, self.errors, self.sent = cluster, topic, [], 0
        config = cluster.client(**{"enable_idempotence": True, "linger_ms": 0, **settings})
        self.producers = [Producer(config) for _ in range(producers)]

    def write(self, rounds=50):
        """Has every producer write its next numbers to each hot partition, and waits for them."""
        for _, producer in itertools.product(range(rounds), self.producers):
            key = b"%d" % self.producers.index(producer)
            for partition in HOT:
                value = b"%01000d" % (self.sent // len(self.producers))
                producer.produce(self.topic, value, key, partition, on_delivery=self._delivered)
            self.sent += 1
        assert [producer.flush(60) for producer in self.producers] == [0] * len(self.producers)

    def _delivered(self, error, _):
        if error:
            self.errors.append(error)

    def verify(self):
        """Every record is there once and in order, and no request was refused on the way."""
        assert self.errors == []
        found = {}
        for record in clients.read(self.cluster, self.topic, PARTITIONS):
            found.setdefault((record.partition(), record.key()), []).append(int(record.value()))
        assert len(found) == len(HOT) * len(self.producers)
        wanted = list(range(self.sent // len(self.producers)))
        assert all(numbers == wanted for numbers in found.values())
        for node in self.cluster.brokers.values():
            assert Scrape(node)("request_errors_total", api="Produce") == 0
