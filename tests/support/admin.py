"""An operator's requests, and waiting for a cluster to act on them."""

import wire
from cluster import eventually
from raw_client import TOPIC_RESOURCE, RawClient, Topic, fresh_name, new_topic

PREFERRED, UNCLEAN = 0, 1
SET, DELETE, APPEND, SUBTRACT = range(4)
METADATA_LOG = [{"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}]


class Admin(RawClient):
    def state(self, topic):
        """The metadata of partition 0, as the connected node sees it."""
        return self.describe(topic.name).partitions[0]

    def await_state(self, topic, leader=None, isr=None, replicas=None):
        def reached():
            state = self.state(topic)
            return (
                leader in (None, state.leader_id)
                and (isr is None or set(isr) == set(state.isr_nodes))
                and replicas in (None, state.replica_nodes)
                and state
            )

        return eventually(reached, f"{topic.name} has {leader=}, {isr=}, {replicas=}")

    def live_brokers(self):
        return {broker.node_id for broker in self.request("Metadata").brokers}

    def quorum(self):
        response = self.request("DescribeQuorum", topics=METADATA_LOG)
        return response.topics[0].partitions[0]

    def voters(self):
        return sorted(voter.replica_id for voter in self.quorum().current_voters)

    def try_reassign(self, topic, replicas, version=None, **fields):
        """Reassigns partition 0 and returns the error code. `replicas=None` cancels."""
        topics = [{"name": topic.name, "partitions": [{"replicas": replicas}]}]
        response = self.request("AlterPartitionReassignments", version, topics=topics, **fields)
        assert response.error_code == wire.NONE, response
        [[result]] = (topic.partitions for topic in response.responses)
        assert bool(result.error_code) == bool(result.error_message), result
        return result.error_code

    def reassignments(self, version=None, **fields):
        """Maps each topic in reassignment to its replicas, adding replicas and removing ones."""
        response = self.request("ListPartitionReassignments", version, **fields)
        assert response.error_code == wire.NONE, response
        return {
            topic.name: (p.replicas, p.adding_replicas, p.removing_replicas)
            for topic in response.topics
            for p in topic.partitions
        }

    def elect(self, topic, kind=PREFERRED, version=None):
        """Returns partition 0's error code, or with no topic the code of each topic elected."""
        named = topic and [{"topic": topic.name, "partitions": [0]}]
        response = self.request("ElectLeaders", version, election_type=kind, topic_partitions=named)
        assert response.error_code == wire.NONE, response
        results = response.replica_election_results
        codes = {t.topic: p.error_code for t in results for p in t.partition_result}
        return codes[topic.name] if topic else codes

    def try_alter(self, api, version, kind, name, configs, **fields):
        resource = {"resource_type": kind, "resource_name": name, "configs": configs}
        [result] = self.request(api, version, resources=[resource], **fields).responses
        assert (result.resource_type, result.resource_name) == (kind, name)
        assert bool(result.error_code) == bool(result.error_message), result
        return result.error_code

    def replace(self, name, values, kind=TOPIC_RESOURCE, version=None, **fields):
        configs = [{"name": key, "value": str(value)} for key, value in values.items()]
        return self.try_alter("AlterConfigs", version, kind, name, configs, **fields)

    def change(self, name, values, kind=TOPIC_RESOURCE, version=None, how=SET, **fields):
        """A value of None deletes its setting."""
        configs = [
            {"name": key, "config_operation": DELETE, "value": None}
            if value is None
            else {"name": key, "config_operation": how, "value": str(value)}
            for key, value in values.items()
        ]
        return self.try_alter("IncrementalAlterConfigs", version, kind, name, configs, **fields)

    def await_setting(self, name, key, value, kind=TOPIC_RESOURCE):
        def reached():
            config = self.configs(name, kind, [key], include_synonyms=True)[key]
            return config.value == str(value) and config

        return eventually(reached, f"{key} of {name!r} is {value}")


def place(cluster, on, config=None):
    """Creates a one-partition topic on these brokers, and waits until every broker knows it."""
    admin = Admin(cluster.brokers[on[0]])
    eventually(lambda: admin.live_brokers() >= set(on), f"brokers {on} are live")
    result = admin.try_create(new_topic(fresh_name(), -1, -1, config, [on]), timeout_ms=30_000)
    assert result.error_code == wire.NONE, result
    topic = Topic(result.name, result.topic_id)
    for node in cluster.brokers.values():
        if node.running:
            Admin(node).await_state(topic, leader=on[0], isr=on)
    return topic


def leading(node, topic):
    """A connection to `node`, once it leads the topic and knows its high watermark."""

    def serving():
        admin = Admin(node)
        read = admin.read(topic)
        is_leader = admin.state(topic).leader_id == node.id
        return is_leader and not read.error_code and read.high_watermark >= 0 and admin

    return eventually(serving, f"node {node.id} leads {topic.name}")


def active_controller(cluster, via=None):
    via = via or next(node for node in cluster.brokers.values() if node.running)
    return eventually(
        lambda: cluster.nodes[Admin(via).quorum().leader_id], "a controller is active"
    )


def await_replicas(cluster, topic, ids):
    """Waits until these brokers are the ISR and hold the same bytes."""
    for i in ids:
        eventually(lambda i=i: Admin(cluster.brokers[i]), f"node {i} is up").await_state(
            topic, isr=ids
        )
    eventually(
        lambda: len({cluster.brokers[i].log_bytes(topic.name) for i in ids}) == 1,
        "every replica holds the same bytes",
    )
