name: Replication factor 3, compressed
driverClass: io.openmessaging.benchmark.driver.kafka.KafkaBenchmarkDriver
replicationFactor: 3
topicConfig: |
  min.insync.replicas=2
commonConfig: |
  request.timeout.ms=60000
producerConfig: |
  acks=all
  linger.ms=2
  batch.size=65536
  compression.type=lz4
consumerConfig: |
  auto.offset.reset=earliest
  max.partition.fetch.bytes=4194304
