name: 50,000 records of 1 KiB a second
topics: 1
partitionsPerTopic: 6
messageSize: 1024
keyDistributor: NO_KEY
useRandomizedPayloads: true
randomBytesRatio: 0.25
randomizedPayloadPoolSize: 500
producersPerTopic: 2
subscriptionsPerTopic: 1
consumerPerSubscription: 3
producerRate: 50000
consumerBacklogSizeGB: 0
warmupDurationMinutes: 1
testDurationMinutes: 2
