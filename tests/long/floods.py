"""Floods a node that has a cap on its memory with groups, offsets or transactional ids."""

import collections
import itertools
import time

from busy_groups import join_request
from bystander import watching

import wire
from cluster import Cluster, eventually
from monitoring import Scrape, with_http
from raw_client import restart
from txn_producer import TxnProducer
from wire import pack, string

MIB = 1 << 20
CONNECTIONS, PARTITIONS = 100, 100


def groups(number, padding):
    """One member, whose regex matches no topic."""
    request = join_request(f"group-{number}", f"member-{number}".ljust(padding, "m"), "none")
    return 68, 1, request, slice(9, 11)


def offsets(number, padding):
    """One group's offsets for all partitions of a topic."""
    head = string(f"group-{number}") + pack("i", -1) + string("") + pack("qi", -1, 1)
    each = (pack("iq", index, 1) + string("m" * padding) for index in range(PARTITIONS))
    return 8, 2, head + string("flooded") + pack("i", PARTITIONS) + b"".join(each), slice(-2, None)


def transactional_ids(number, padding):
    request = string(f"transactional-id-{number}".ljust(padding, "t")) + pack("i", 60_000)
    return 22, 1, request, slice(8, 10)


KINDS = {
    groups: ("group.memory.max.bytes", wire.GROUP_MAX_SIZE_REACHED),
    offsets: ("offsets.memory.max.bytes", wire.INVALID_COMMIT_OFFSET_SIZE),
    transactional_ids: ("transaction.memory.max.bytes", wire.POLICY_VIOLATION),
}


def flood(node, requests):
    """Counts the responses by error code. A request is an API, a version, a body, and where the
    response has its error code."""
    connections, codes = [wire.Connection(node) for _ in range(CONNECTIONS)], collections.Counter()
    while batch := list(itertools.islice(requests, CONNECTIONS)):
        pairs = zip(connections, batch, strict=False)
        sent = [(one, one.send(*request), code) for one, (*request, code) in pairs]
        codes.update(int.from_bytes(one.receive(id).data[code], "big") for one, id, code in sent)
    return codes


def await_coordinators(client):
    def are_loaded():
        # The filters match nothing, so the responses are short.
        listed = client.request("ListGroups", states_filter=["Dead"])
        return not (
            listed.error_code
            or client.request("ListTransactions", state_filters=["Dead"]).error_code
        )

    eventually(are_loaded, "the coordinators are loaded")


def await_scan(node, since):
    """A scan for the metrics holds every group's offsets, which must fit under the cap too."""

    def is_new():
        seconds = time.monotonic() - since
        ages = Scrape(node).samples("survey_age_seconds")
        return any(age.value < seconds for age in ages)

    eventually(is_new, "a scan has seen the flood", seconds=300)


def measure(root, kind, count, padding, cap_mib, limit_mib=None):
    """Sends `count` requests, then restarts the node. Returns how many requests were refused."""
    setting, refusal = KINDS[kind]
    settings = with_http(
        num_shards=1,
        offsets_topic_num_partitions=50,
        transaction_state_log_num_partitions=50,
        group_consumer_session_timeout_ms=3_600_000,
    )
    cluster = Cluster(root, settings=settings | ({setting: limit_mib * MIB} if limit_mib else {}))
    node = cluster.brokers[1]
    node.launcher = ["prlimit", f"--as={cap_mib * MIB}"]
    with cluster:
        topic, client = cluster.create(PARTITIONS, name="flooded"), TxnProducer(node)
        client.request("FindCoordinator", coordinator_keys=["any"])
        await_coordinators(client)
        with watching(node, topic, f"{count} requests for {kind.__name__}"):
            codes = flood(node, (kind(number, padding) for number in range(count)))
            flooded = time.monotonic()
        assert set(codes) <= {wire.NONE, refusal}, codes
        await_scan(node, flooded)
        figures = {"accepted": codes[wire.NONE], "MiB": round(node.anonymous_mib)}
        with watching(node, topic, "listing them"):
            for api in ("ListGroups", "ListTransactions"):
                client.receive(client.send_request(api)[1])
        node.kill()
        started = time.monotonic()
        await_coordinators(restart(node))
        figures["restart and load s"] = round(time.monotonic() - started, 1)
        figures["MiB after"] = round(node.anonymous_mib)
        assert flood(node, iter([kind(0, padding)])) == {wire.NONE: 1}
        print("\n", figures)
        return codes[refusal]
