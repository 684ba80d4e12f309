image:
  # Build the image from packaging/docker/Dockerfile, and push it to your own registry.
  repository: penstock
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The default follows from the namespace and the release's name. It cannot change later.
clusterId: ""
clusterDomain: cluster.local

brokers:
  replicas: 3
  # The memory limit covers the page cache too. A CPU limit sets the number of shards.
  # Without one, a broker has a shard on each CPU of its machine.
  resources:
    requests: {cpu: "1", memory: 2Gi}
  storage:
    size: 100Gi
    # The default is the cluster's default storage class.
    className: ""
  nodeSelector: {}
  tolerations: []

controllers:
  # The number of voters, which cannot change later. Unless the controllers are dedicated, the
  # first brokers are the voters.
  replicas: 3
  dedicated: false
  # The remaining values are for dedicated controllers.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  storage:
    size: 10Gi
    className: ""
  nodeSelector: {}
  tolerations: []

# Further settings of every node, as in server.properties.
settings: {}

# How strictly pods spread over zones and machines: ScheduleAnyway or DoNotSchedule.
spread:
  zones: ScheduleAnyway
  machines: ScheduleAnyway

tls:
  # A secret with tls.crt, tls.key and ca.crt, which turns TLS on for every listener.
  secretName: ""

sasl:
  # A secret with a password under each of the two user names below, which turns SCRAM-SHA-512 and
  # ACLs on for every listener.
  secretName: ""
  nodeUser: node
  adminUser: admin
  # Super users besides those two.
  superUsers: []

# A listener for clients outside Kubernetes, with a Service for each broker.
external:
  enabled: false
  # LoadBalancer or NodePort.
  type: LoadBalancer
  # The host that a broker advertises, with {id} for its id, such as kafka-{id}.example.com. With
  # NodePort the default is the address of the broker's machine.
  host: ""
  # With NodePort, broker N has this port plus N.
  firstNodePort: 30092
  # Annotations of each Service, in which {id} stands for the broker's id too.
  annotations: {}
  # Allows the listener without TLS and SASL.
  allowInsecure: false

serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# RuntimeDefault forbids io_uring, so nodes use epoll. A Localhost profile can allow it.
seccompProfile:
  type: RuntimeDefault

podAnnotations: {}
priorityClassName: ""
