//! Joins logs, replication and sockets into a node.
