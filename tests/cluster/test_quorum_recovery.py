"""`storage recover-quorum` after the loss of most voters, and `topic adopt` after that."""

import contextlib
import json
import shutil

import pytest
from confluent_kafka import Consumer, TopicPartition

from admin import Admin, await_replicas, place
from clients import numbered, read, values, write
from cluster import eventually, penstock
from commands import Commands
from controllers import controller_address, dedicated_controller
from steady_load import Load


def recover(node, *flags):
    return penstock("storage", "recover-quorum", "--config", node.config, *flags)


def recovered(node):
    result = recover(node, "--yes", "--json")
    assert result.returncode == 0, result
    return json.loads(result.stdout)


def last_words(node):
    assert node.process.wait(60) == 1
    return node.log().split("error: ")[-1]


def empty(cluster, node):
    shutil.rmtree(node.data)
    node.format(cluster.id)


def new_producer_id(node):
    def allocated():
        response = Admin(node).request("InitProducerId", transactional_id=None)
        return response.error_code == 0 and [response.producer_id]

    return eventually(allocated, "a producer id is allocated")[0]


def await_voters(node, ids):
    eventually(lambda: Admin(node).voters() == ids, f"{ids} vote")


def test_two_of_three_nodes_are_lost_under_load_and_no_record_is(start_cluster):
    cluster = start_cluster()
    topic, (*lost, survivor) = place(cluster, [1, 2, 3]), cluster.nodes.values()
    with Load(cluster, topic) as load:
        load.await_progress()
        assert "is locked" in recover(survivor, "--yes").stderr
        for node in lost:
            node.freeze()
        survivor.kill()
        assert "voter 1 is running" in recover(survivor, "--yes").stderr
        for node in lost:
            node.kill()
            empty(cluster, node)
        log = survivor.data / "metadata" / "raft.log"
        before = log.read_bytes()
        unconfirmed, shown = recover(survivor), recover(survivor, "--dry-run").stdout
        assert unconfirmed.returncode == 1 and "--yes" in unconfirmed.stderr
        assert {("Voters", "1,2,3"), ("Topics", "1")} <= {
            tuple(line.split()) for line in shown.splitlines()
        }
        assert "empty" in recover(lost[0], "--yes").stderr and log.read_bytes() == before
        with open(recovered(survivor)["former_log"], "rb") as copy:
            assert copy.read() == before
        cluster.start(*cluster.nodes.values())
        await_voters(survivor, [1, 2, 3])
        await_replicas(cluster, topic, [1, 2, 3])
        survivor.stop()
        load.check()


def test_brokers_never_go_back_to_the_former_voters(start_cluster):
    def three_controllers(cluster):
        ids = [100, *(dedicated_controller(cluster, i, {}).id for i in (101, 102))]
        voters = ",".join(f"{i}@{controller_address(cluster.nodes[i])}" for i in ids)
        for node in cluster.nodes.values():
            node.configure({"controller.quorum.voters": voters})
            shutil.rmtree(node.data, ignore_errors=True)
            node.format(cluster.id)

    cluster = start_cluster(3, dedicated_controller=True, prepare=three_controllers)
    topic, brokers = place(cluster, [1, 2, 3]), list(cluster.brokers.values())
    survivor, *former = (cluster.nodes[i] for i in (100, 101, 102))
    eventually(
        lambda: topic.name.encode() in survivor.data.joinpath("metadata/raft.log").read_bytes(),
        "the survivor has the topic",
    )
    with Load(cluster, topic) as load:
        load.await_progress()
        for node in survivor, *former:
            node.kill()
        load.await_progress()
        recovered(survivor)
        survivor.start()
        assert all("Start it again" in last_words(node) for node in brokers)
        cluster.start(*brokers)
        load.await_progress()

        # With the survivor down, the former voters elect a controller, and no broker follows it.
        survivor.kill()
        brokers[2].kill()
        for node in *former, brokers[2]:
            node.start()
        assert "is a former voter" in last_words(brokers[2])
        survivor.start()
        for node in former:
            assert "move the folder `metadata`" in last_words(node)
            shutil.rmtree(node.data / "metadata")
        cluster.start(*former, brokers[2])
        await_voters(brokers[0], [100, 101, 102])
        load.check()


@pytest.mark.parametrize("disks", [1, 2])
def test_a_stale_survivor_repeats_no_id_and_what_it_never_knew_is_adopted(start_cluster, disks):
    def add_disks(cluster):
        for node in cluster.nodes.values():
            dirs = [node.data, *(f"{node.data}-{disk}" for disk in range(1, disks))]
            node.configure({"log.dirs": ",".join(map(str, dirs))})
            node.format(cluster.id, "--ignore-formatted")

    cluster = start_cluster(prepare=add_disks)
    commands, (survivor, *former) = Commands(cluster), cluster.nodes.values()
    known = place(cluster, [1, 2, 3])
    cluster.create(1, 2, name="grown")
    moved = place(cluster, [2])
    write(cluster, known.name, numbered(100))
    write(cluster, moved.name, numbered(20))
    survivor.stop()

    write(cluster, known.name, numbered(100, 100))
    Admin(former[0]).try_reassign(moved, [3])
    eventually(lambda: not list(former[0].data.parent.glob(f"data-2*/{moved.name}-0")), "it moves")
    cluster.create(on=[2, 3], name="taken")
    write(cluster, "taken", numbered(10))
    cluster.create(on=[3], name="lost")
    write(cluster, "lost", numbered(20))
    more = {"name": "grown", "count": 2, "assignments": [{"broker_ids": [3, 2]}]}
    Admin(former[0]).request("CreatePartitions", topics=[more], timeout_ms=30_000)
    write(cluster, "grown", [{"value": b"second", "partition": 1}])
    epoch, producer_id = Admin(former[0]).state(known).leader_epoch, new_producer_id(former[1])
    for node in former:
        node.kill()

    assert set(recovered(survivor)["topics"]) == {"grown", known.name, moved.name}
    cluster.start(survivor)
    assert new_producer_id(survivor) > producer_id
    assert "broker 2 is down" in commands.refusal("topic", "adopt")
    for node in former:
        node.start()
    for node in former:
        assert "was recovered" in last_words(node)
        shutil.rmtree(node.data / "metadata")
    cluster.start(*former)
    await_voters(survivor, [1, 2, 3])
    assert values(cluster, known.name) == numbered(200)
    assert Admin(survivor).state(known).leader_epoch > epoch

    cluster.create(on=[2, 3], name="taken")
    write(cluster, "taken", [b"new"])
    listed = {it["name"]: it for it in commands.json("topic", "adopt")["topics"]}
    assert {name: (it["partitions"], it["brokers"]) for name, it in listed.items()} == {
        "grown": ([1], [2, 3]),
        "lost": ([0], [3]),
        moved.name: ([0], [3]),
        "taken": ([0], [2, 3]),
    }
    assert "--name" in commands.refusal("topic", "adopt", "taken", "--yes")
    assert "from 2" in commands.refusal("topic", "adopt", "taken", "--name", "a", "-r", 1, "--yes")
    assert "no broker holds" in commands.refusal("topic", "adopt", "absent", "--yes")
    commands.raw("topic", "adopt", listed["taken"]["id"], "--name", "earlier", "--yes")
    commands.raw("topic", "adopt", "lost", "-r", disks, "--yes")
    commands.raw("topic", "adopt", "grown", "--yes")
    assert "--name" in commands.refusal("topic", "adopt", moved.name, "--yes")
    commands.raw("topic", "adopt", moved.name, "--name", "moved", "--yes")
    write(cluster, "earlier", numbered(10, 10))
    assert Admin(survivor).configs("lost")["retention.ms"].value == "-1"
    for restarts in False, True:
        if restarts:
            for node in cluster.nodes.values():
                node.kill()
            cluster.start(*cluster.nodes.values())
        assert commands.json("topic", "adopt") == {"topics": []}
        for name in "earlier", "lost", "moved":
            assert values(cluster, name) == numbered(20)
        assert values(cluster, "taken") == [b"new"]
        assert [(it.partition(), it.value()) for it in read(cluster, "grown", 2)] == [
            (1, b"second")
        ]


def test_adoption_after_repeated_recoveries_keeps_every_record_and_offset(start_cluster):
    cluster = start_cluster()
    commands, (survivor, *former) = Commands(cluster), cluster.nodes.values()
    topic, busy = place(cluster, [2]), place(cluster, [1, 2, 3])

    def lose_the_quorum():
        for node in cluster.nodes.values():
            node.kill()
        for node in former:
            shutil.rmtree(node.data / "metadata")
        recovered(survivor)
        cluster.start(*cluster.nodes.values())
        await_voters(survivor, [1, 2, 3])

    lose_the_quorum()
    lose_the_quorum()
    write(cluster, topic.name, numbered(10))
    survivor.stop()
    Admin(former[0]).try_reassign(topic, [3])
    eventually(lambda: not former[0].segments(topic.name), "the partition moves")
    with contextlib.closing(Consumer(cluster.client(group_id="kept"))) as consumer:
        consumer.commit(offsets=[TopicPartition(busy.name, 0, 7)], asynchronous=False)
    lose_the_quorum()

    with Load(cluster, busy) as load:
        commands.raw("topic", "adopt", "__consumer_offsets", "--yes")
        commands.raw("topic", "adopt", topic.name, "--name", "moved", "--yes")
        write(cluster, "moved", numbered(10, 10))
        load.check()
    assert values(cluster, "moved") == numbered(20)
    assert commands.json("cluster", "export")["groups"] == {"kept": {busy.name: {"0": 7}}}
    assert Admin(survivor).configs("__consumer_offsets")["cleanup.policy"].value == "compact"
