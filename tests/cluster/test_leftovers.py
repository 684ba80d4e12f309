"""A node deletes files only with proof that they are unwanted, and resumes no outdated log."""

import shutil

import pytest

import wire
from admin import Admin, await_replicas, leading, place
from clients import read, values, write
from cluster import PROMPT_CLEANUP, eventually
from wire import batch

PROMPT = PROMPT_CLEANUP | {"log.segment.delete.delay.ms": 0, "broker.session.timeout.ms": 1500}
COMPACTED = {
    "cleanup.policy": "compact",
    "segment.ms": 100,
    "min.cleanable.dirty.ratio": 0.01,
    "delete.retention.ms": 100,
}


def keeps(node, value):
    return any(value in path.read_bytes() for path in node.data.rglob("*.log"))


def move(admin, topic, replicas):
    assert admin.try_reassign(topic, replicas) == wire.NONE
    admin.await_state(topic, isr=replicas, replicas=replicas)


def swap_metadata(node, incoming, outgoing):
    (node.data / "metadata").rename(outgoing)
    shutil.copytree(incoming, node.data / "metadata")


@pytest.mark.parametrize("absence", ["stopped", "frozen"])
def test_a_replica_that_is_moved_away_and_back_unawares_revives_no_deleted_key(
    start_cluster, absence
):
    cluster = start_cluster(2, dedicated_controller=True, settings=PROMPT)
    topic, admin = place(cluster, [1, 2], COMPACTED), Admin(cluster.brokers[1])
    away = cluster.brokers[2]
    write(cluster, topic.name, [{"key": key, "value": b"v"} for key in [b"kept", b"deleted"]])
    cluster.brokers.pop(2)
    if absence == "stopped":
        away.stop()
    else:
        away.freeze()
    move(admin, topic, [1])
    write(cluster, topic.name, [{"key": b"deleted", "value": None}])

    def keys():
        write(cluster, topic.name, [{"key": b"filler", "value": b"rolls the segment"}])
        return {record.key() for record in read(cluster, topic.name)} - {b"filler"}

    eventually(lambda: keys() == {b"kept"}, "the tombstone goes")
    assert admin.try_reassign(topic, [1, 2]) == wire.NONE
    cluster.brokers[2] = away
    if absence == "stopped":
        cluster.start(away)
    else:
        away.thaw()
    admin.await_state(topic, isr=[1, 2])
    eventually(lambda: not keeps(away, b"deleted"), "the old log is deleted")
    move(admin, topic, [2])
    assert keys() == {b"kept"}


def test_a_returning_broker_deletes_what_was_deleted_or_moved_and_nothing_else(start_cluster):
    cluster = start_cluster(3, dedicated_controller=True, settings=PROMPT)
    admin, (_, away, third) = Admin(cluster.brokers[1]), cluster.brokers.values()
    deleted, moved, arriving = (place(cluster, on) for on in ([1, 2], [1, 2], [1]))
    for topic, value in [(deleted, b"deleted"), (moved, b"moved"), (arriving, b"arriving")]:
        admin.append(topic, batch([value]))
    # The third broker keeps this reassignment open, and the second is then dropped from the ISR.
    third.stop()
    assert admin.try_reassign(arriving, [1, 2, 3]) == wire.NONE
    await_replicas(cluster, arriving, [1, 2])
    away.stop()
    copied = away.segments(arriving.name)[0].open("rb")

    others = ["do-not-delete", f"{deleted.name}-0.old-delete", "backup-2024"]
    for name in others:
        (away.data / name).mkdir()
        (away.data / name / "notes.txt").write_text("an operator's")
    shutil.copytree(away.data / f"{deleted.name}-0", away.data / "copy-0")
    admin.request("DeleteTopics", topics=[{"name": deleted.name}], timeout_ms=30_000)
    move(admin, moved, [1])
    cluster.start(away)

    def names():
        return {path.name for path in away.data.iterdir() if path.is_dir()}

    expected = {*others, "copy-0", f"{arriving.name}-0"}
    eventually(lambda: names() == expected, "only the two partitions are removed")
    await_replicas(cluster, arriving, [1, 2])
    with copied:
        assert away.segments(arriving.name)[0].samefile(f"/proc/self/fd/{copied.fileno()}")


def test_a_start_on_older_metadata_deletes_nothing_and_the_newer_brings_it_back(
    start_cluster, tmp_path
):
    cluster = start_cluster(2, dedicated_controller=True, settings=PROMPT)
    controller, (first, second) = cluster.nodes[100], cluster.brokers.values()
    moved = place(cluster, [1])
    controller.stop()
    shutil.copytree(controller.data / "metadata", tmp_path / "older")
    controller.start()
    newer = place(cluster, [1])
    for topic, value in [(moved, b"moved since"), (newer, b"created since")]:
        write(cluster, topic.name, [value])
    move(Admin(first), moved, [2])

    controller.stop()
    swap_metadata(controller, tmp_path / "older", tmp_path / "newer")
    controller.start()
    for node in (first, second):
        assert node.process.wait(60) == 1
        assert "restored from an older copy" in node.log().split("error: ")[-1]
    cluster.start(first, second)
    eventually(
        lambda: list(second.data.glob(f"{moved.name}-0.*-stray")), "the directory is set aside"
    )
    assert cluster.logged(f"{newer.name}-0 is kept")
    for node in (first, second, controller):
        node.stop()
    assert keeps(second, b"moved since")

    swap_metadata(controller, tmp_path / "newer", tmp_path / "used")
    cluster.start(controller, first, second)
    assert values(cluster, newer.name) == [b"created since"]


def test_older_metadata_makes_no_replica_truncate_or_write_in_an_earlier_epoch(
    start_cluster, tmp_path
):
    cluster = start_cluster(2, dedicated_controller=True, settings=PROMPT)
    controller, (first, second) = cluster.nodes[100], cluster.brokers.values()
    topic, admin = place(cluster, [1, 2]), Admin(second)
    leading(first, topic).append(topic, batch([b"before the copy"]))
    shutil.copytree(controller.data / "metadata", tmp_path / "older")
    for replicas in [[2, 1], [1, 2]] * 3:
        move(admin, topic, replicas)
        assert admin.elect(topic) == wire.NONE
    # In the backup the first broker leads, and both brokers have shut down cleanly.
    first.stop()
    leading(second, topic).append(
        topic, batch([b"only on the second"], admin.new_producer_id(), 0, 0)
    )
    second.stop()
    controller.stop()
    swap_metadata(controller, tmp_path / "older", tmp_path / "newer")

    cluster.start(controller, first, second)
    # Under the old producer id, the next batch would pass for a retry.
    producer = Admin(second).new_producer_id()
    leading(second, topic).append(topic, batch([b"after the restore"], producer, 0, 0))
    await_replicas(cluster, topic, [1, 2])
    for node in (first, second):
        node.kill()
    cluster.start(first, second)
    expected = [b"before the copy", b"only on the second", b"after the restore"]
    assert values(cluster, topic.name) == expected


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_damage_to_the_metadata_logs_last_write_stops_the_start_and_truncates_nothing(
    start_cluster, ending
):
    cluster = start_cluster(1)
    topic, node = cluster.create(), cluster.brokers[1]
    getattr(node, ending)()
    log = node.data / "metadata" / "raft.log"
    whole = log.read_bytes()
    for damaged in [whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-40]]:
        log.write_bytes(damaged)
        node.start()
        assert node.process.wait(60) == 1
        assert "raft.log is damaged" in node.log().split("error: ")[-1]
        assert log.read_bytes() == damaged
    log.write_bytes(whole)
    cluster.start(node)
    assert cluster.leader(topic) is node
