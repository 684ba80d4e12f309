"""Adds dedicated controllers to a cluster, and finds a node's controller address."""

from cluster import Node, free_ports


def controller_address(node):
    return node.settings["listeners"].split("CONTROLLER://")[1].split(",")[0]


def dedicated_controller(cluster, node_id, settings):
    """Makes a controller that is neither formatted nor started. The cluster kills it at its end."""
    model, [port] = next(iter(cluster.nodes.values())), free_ports(1)
    node = cluster.nodes[node_id] = Node(node_id, model.config.parent, None)
    node.config.write_text(model.config.read_text())
    own = {"node.id": node_id, "log.dirs": node.data, "process.roles": "controller"}
    node.configure(own | {"listeners": f"CONTROLLER://127.0.0.1:{port}"} | settings)
    return node


def finding(*nodes):
    """The settings by which a node finds the quorum through these controllers."""
    addresses = ",".join(map(controller_address, nodes))
    return {"controller.quorum.voters": None, "controller.quorum.bootstrap.servers": addresses}
