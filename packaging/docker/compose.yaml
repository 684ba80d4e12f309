# Three nodes, for trying a cluster on one machine. Clients connect to localhost:9092.
# From this directory: docker compose build && docker compose up
name: penstock

x-node: &node
  image: penstock
  pull_policy: never
  read_only: true
  # Docker's own profile forbids io_uring, under which a node would use epoll.
  security_opt:
    - seccomp=./seccomp.json
  stop_grace_period: 60s

x-settings: &settings
  CLUSTER_ID: UGVuc3RvY2tDb21wb3NlMQ
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@node-1:9093,2@node-2:9093,3@node-3:9093
  KAFKA_LISTENERS: INSIDE://:9091,OUTSIDE://:9092,CONTROLLER://:9093
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
  KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_MIN_INSYNC_REPLICAS: 2

services:
  node-1:
    <<: *node
    # Only one service builds the image, since concurrent builds of one image collide.
    build:
      context: ../..
      dockerfile: packaging/docker/Dockerfile
    environment:
      <<: *settings
      KAFKA_NODE_ID: 1
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-1:9091,OUTSIDE://localhost:9092
    ports: ["127.0.0.1:9092:9092", "127.0.0.1:9644:9644"]
    volumes: ["node-1:/var/lib/penstock"]
  node-2:
    <<: *node
    environment:
      <<: *settings
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-2:9091,OUTSIDE://localhost:9093
    ports: ["127.0.0.1:9093:9092", "127.0.0.1:9645:9644"]
    volumes: ["node-2:/var/lib/penstock"]
  node-3:
    <<: *node
    environment:
      <<: *settings
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-3:9091,OUTSIDE://localhost:9094
    ports: ["127.0.0.1:9094:9092", "127.0.0.1:9646:9644"]
    volumes: ["node-3:/var/lib/penstock"]

volumes:
  node-1:
  node-2:
  node-3:
