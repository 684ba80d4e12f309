"""Adding and removing voters while a cluster serves."""

import shutil

import pytest

import wire
from admin import Admin, active_controller, await_replicas, place
from commands import Commands
from controllers import controller_address, dedicated_controller, finding
from steady_load import Load


def found_alone(cluster, founding):
    """Makes node 1 the only initial voter. The other nodes are controllers without a vote."""
    first, *others = cluster.nodes.values()
    voter = f"1@{controller_address(first)}"
    settings, flags = {
        "voters": ({"controller.quorum.voters": voter}, []),
        "standalone": (finding(first), ["--standalone"]),
        "initial-controllers": (finding(first), ["-I", f"{voter}:MvDxzVmcRsaTz33bUuRU6A"]),
    }[founding]
    for node in cluster.nodes.values():
        shutil.rmtree(node.data)
        node.configure(finding(first) if node in others else settings)
        node.format(cluster.id, *(["--no-initial-controllers"] if node in others else flags))


@pytest.mark.parametrize("founding", ["voters", "standalone", "initial-controllers"])
def test_one_voter_grows_to_five_and_moves_to_three_dedicated_controllers(start_cluster, founding):
    cluster = start_cluster(prepare=lambda cluster: found_alone(cluster, founding))
    commands, nodes, voters = Commands(cluster), cluster.nodes, {1}
    topic = place(cluster, [1, 2, 3])
    assert Admin(nodes[1]).voters() == [1]

    def add(node_id):
        if node_id not in nodes:
            node = dedicated_controller(cluster, node_id, finding(nodes[min(voters)]))
            node.format(cluster.id, "--no-initial-controllers")
            node.start()
        voters.add(node_id)
        address = controller_address(nodes[node_id])
        result = commands.json("cluster", "voter", "add", node_id, "--address", address)
        assert result == {"added": node_id, "voters": sorted(voters)}
        load.await_progress()

    def remove(node_id):
        voters.remove(node_id)
        assert commands.json("cluster", "voter", "remove", node_id)["voters"] == sorted(voters)
        load.await_progress()

    with Load(cluster, topic) as load:
        for node_id in 2, 3, 11, 12:
            add(node_id)
        remove(active_controller(cluster).id)
        dead = nodes[max(voters)]
        dead.kill()
        remove(dead.id)
        assert len(voters) == 3
        while combined := voters & {1, 2, 3}:
            add(max(nodes) + 1)
            remove(min(combined))
        # The brokers' settings name only node 1, which no longer votes.
        last = active_controller(cluster)
        last.kill()
        place(cluster, [1, 2, 3])
        assert {node for node in nodes.values() if not node.running} == {dead, last}
        listener = nodes[1].settings["listeners"].split(",")[0]
        nodes[1].stop()
        nodes[1].configure({"process.roles": "broker", "listeners": listener})
        nodes[1].configure(finding(*(nodes[i] for i in voters)))
        cluster.start(nodes[1])
        load.check()
    assert cluster.logged("fencing") == []


def test_the_only_initial_voter_is_emptied_and_founds_no_second_cluster(start_cluster):
    cluster = start_cluster(prepare=lambda cluster: found_alone(cluster, "voters"))
    commands, (first, *others) = Commands(cluster), cluster.nodes.values()
    topic = place(cluster, [2, 3, 1])
    for node in others:
        commands.raw("cluster", "voter", "add", node.id, "--address", controller_address(node))
    with Load(cluster, topic) as load:
        load.await_progress()
        first.kill()
        load.check()
    shutil.rmtree(first.data)
    first.format(cluster.id)
    first.start()
    assert first.process.wait(60) == 1 and "has begun a new metadata log" in first.log()

    shutil.rmtree(first.data / "metadata")
    first.configure({"controller.quorum.bootstrap.servers": controller_address(others[0])})
    cluster.start(first)
    await_replicas(cluster, topic, [2, 3, 1])
    others[0].kill()
    place(cluster, [1, 3])


def test_a_change_that_would_leave_no_live_majority_is_refused(start_cluster):
    cluster = start_cluster()
    commands, active = Commands(cluster), active_controller(cluster)
    dead, live = (node for node in cluster.nodes.values() if node is not active)
    dead.kill()
    refusal = commands.refusal("cluster", "voter", "remove", live.id)
    assert "no live majority" in refusal and f"node {dead.id}" in refusal
    assert "none may fail" in commands.raw("cluster", "voter", "remove", dead.id).decode()
    commands.raw("cluster", "voter", "remove", live.id)
    assert "only voter" in commands.refusal("cluster", "voter", "remove", active.id)
    # The settings still list the removed voters, which run as brokers.
    cluster.start(dead)
    place(cluster, [dead.id, live.id])
    assert Admin(dead).voters() == [active.id]


def test_bad_requests_get_kafkas_errors(shared_cluster):
    admin, commands = Admin(shared_cluster.brokers[1]), Commands(shared_cluster)
    here = [{"name": "CONTROLLER", "host": "127.0.0.1", "port": shared_cluster.brokers[1].port}]
    for api, fields, code in [
        ("AddRaftVoter", {"voter_id": 2, "listeners": here}, wire.DUPLICATE_VOTER),
        ("AddRaftVoter", {"voter_id": 9, "listeners": here}, wire.REQUEST_TIMED_OUT),
        (
            "AddRaftVoter",
            {"voter_id": 2, "listeners": here, "ack_when_committed": False},
            wire.DUPLICATE_VOTER,
        ),
        ("AddRaftVoter", {"voter_id": 9, "listeners": []}, wire.INVALID_REQUEST),
        ("AddRaftVoter", {"voter_id": -1, "listeners": here}, wire.INVALID_REQUEST),
        ("AddRaftVoter", {"cluster_id": "other"}, wire.INCONSISTENT_CLUSTER_ID),
        ("RemoveRaftVoter", {"cluster_id": "other"}, wire.INCONSISTENT_CLUSTER_ID),
        ("RemoveRaftVoter", {"voter_id": 9}, wire.VOTER_NOT_FOUND),
    ]:
        assert admin.request(api, **fields).error_code == code, fields
    assert "not a voter" in commands.refusal("cluster", "voter", "remove", 9)
    wildcard = commands.refusal("cluster", "voter", "add", 9, "--address", "0.0.0.0:9093")
    assert "can connect to" in wildcard
    assert admin.voters() == [1, 2, 3]
