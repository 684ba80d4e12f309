"""Compares the forecasts of `profile cache` with what then happens to a node under a memory limit.

A slow group has fallen out once it has read a MiB from the disk. A stopped group has fallen out
once mincore misses more than 1% of its unread bytes."""

import contextlib
import json
import statistics
import tempfile
import time

import pytest
from confluent_kafka import Consumer, TopicPartition
from paced_clients import RECORD_BYTES, PacedConsumer, PacedProducer

from cgroups import memory_limit
from cluster import Cluster, eventually
from commands import Commands
from page_cache import kept_mapped, never_evicts, resident_bytes
from raw_client import MIB

pytestmark = [
    pytest.mark.skipif(never_evicts(tempfile.gettempdir()), reason="nothing can be evicted here"),
    pytest.mark.timeout(900),
]

LIMIT = 512 * MIB
# What the producers of a test write each second, together.
RATE = 4 * MIB
MAX_ERROR = 0.25


class Experiment:
    """One node under the limit, with its clients."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack, self.node = cluster, stack, cluster.brokers[1]
        self.steady = []

    def profile(self, watch="0"):
        result = Commands(self.cluster).run("profile", "cache", "--watch", watch, "--json")
        assert result.returncode == 0, result
        return json.loads(result.stdout)

    def produce(self, topic, rate):
        return self.stack.enter_context(PacedProducer(self.cluster, topic, rate))

    def consume(self, topic, group, rate, commit_seconds=5):
        consumer = PacedConsumer(self.cluster, topic, group, rate, commit_seconds)
        return self.stack.enter_context(consumer)

    def keep_up(self, topic):
        self.steady.append(f"steady-{len(self.steady)}")
        self.consume(topic, self.steady[-1], 10 * RATE, commit_seconds=30)

    def consume_and_stop(self, topic):
        consumer = self.consume(topic, "stopped", 10 * RATE, commit_seconds=1)
        eventually(lambda: consumer.records, "the group has read records")
        consumer.stop()
        with contextlib.closing(Consumer(self.cluster.client(group_id="stopped"))) as client:
            [committed] = client.committed([TopicPartition(topic, 0)], 30)
        # Batch headers add under a thousandth to this position.
        self.unread = (self.node.segments(topic)[0], committed.offset * RECORD_BYTES)

    def groups(self, report):
        """The groups' forecasts, after checking that those that keep up raise no alarm."""
        groups = {group["group"]: group for group in report["groups"]}
        for name in groups.keys() & self.steady:
            assert groups[name]["outlook"] in ("safe", "unknown"), groups[name]
        return groups

    def await_written(self, producer, size):
        while producer.records * RECORD_BYTES < size:
            self.groups(self.profile())
            time.sleep(1)

    def fallen(self, report):
        path, position = self.unread
        unread = path.stat().st_size - position
        cold = [client["client_id"] for client in report["clients"] if client["disk_bytes"] > MIB]
        return {*cold, *["stopped"] * (resident_bytes(path, position) < 0.99 * unread)}

    def check_forecasts(self):
        """Profiles every second until the slow and the stopped group have fallen out."""
        eventually(lambda: "slow" in self.groups(self.profile()), "the slow group has committed")
        self.profile(watch="90s")
        seen, fell = {name: [] for name in ("slow", "stopped", *self.steady)}, {}
        while not {"slow", "stopped"} <= fell.keys():
            report, now = self.profile(), time.monotonic()
            fell = dict.fromkeys(self.fallen(report), now) | fell
            for name, group in self.groups(report).items():
                if name not in fell:
                    seen[name].append((now, group["outlook"], group["falls_out_in_seconds"]))
            time.sleep(1)
        assert fell.keys() == {"slow", "stopped"}
        worst = [errors(name, seen[name], fell[name]) for name in ("slow", "stopped")]
        assert max(worst) <= MAX_ERROR
        for name in self.steady:
            outlooks = [outlook for _, outlook, _ in seen[name]]
            assert set(outlooks[outlooks.index("safe") :]) == {"safe"}


def errors(name, seen, fell_at):
    """Prints the errors of the forecasts from the first until half of its time had passed, each as
    a share of the time that was really left. Returns the larger of the first and the median error,
    since a stall of the clients or a burst of reclaim upsets single forecasts."""
    outlooks = [outlook for _, outlook, _ in seen]
    seen = seen[outlooks.index("falling") :]
    assert {outlook for _, outlook, _ in seen} <= {"falling", "out"}, seen

    lead = fell_at - seen[0][0]
    assert lead >= 20, f"{name} was warned only {lead:.0f} s ahead"
    shares = [left / (fell_at - at) - 1 for at, _, left in seen if fell_at - at >= lead / 2]
    print(
        f"\n{name}: forecast {seen[0][2]:.0f} s, fell out after {lead:.0f} s. Errors of",
        f"{len(shares)} forecasts: {min(shares):+.0%} to {max(shares):+.0%},",
        f"median {statistics.median(shares):+.0%}",
    )
    return max(abs(shares[0]), statistics.median(map(abs, shares)))


@pytest.fixture
def experiment(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path, settings={"num.shards": 1})
        node = cluster.brokers[1]
        node.launcher = stack.enter_context(memory_limit(LIMIT))
        stack.enter_context(cluster)
        stack.enter_context(kept_mapped(lambda: node.data.glob("topic-*/*.log")))
        yield Experiment(cluster, stack)


def test_groups_on_topics_of_their_own_as_the_cache_fills(experiment):
    busy, slow, idle = (experiment.cluster.create() for _ in range(3))
    producer = experiment.produce(busy, RATE / 2)
    experiment.produce(slow, RATE / 2)
    experiment.keep_up(busy)
    experiment.consume(slow, "slow", RATE / 4)
    experiment.await_written(producer, LIMIT / 8)
    with PacedProducer(experiment.cluster, idle, RATE / 20) as producer:
        experiment.consume_and_stop(idle)
        eventually(lambda: producer.records * RECORD_BYTES > 3 * MIB, "the group has a backlog")
    experiment.check_forecasts()


@pytest.mark.parametrize("readers_ahead", [1, 2])
@pytest.mark.parametrize("cache", ["filling", "full"])
def test_groups_behind_others_on_one_topic(experiment, cache, readers_ahead):
    topic = experiment.cluster.create()
    producer = experiment.produce(topic, RATE)
    for _ in range(readers_ahead):
        experiment.keep_up(topic)
    # The kernel's lists have settled once it has evicted half a cache.
    experiment.await_written(producer, {"filling": LIMIT / 4, "full": LIMIT * 1.5}[cache])
    experiment.consume(topic, "slow", RATE / 2)
    experiment.consume_and_stop(topic)
    experiment.check_forecasts()
