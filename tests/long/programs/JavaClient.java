// Runs one scenario with Kafka's Java clients, and prints what it saw for test_java.py to check.
//
// Usage: JavaClient BOOTSTRAP SCENARIO TOPIC [ARGUMENT...]

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

public class JavaClient {
    static final Duration POLL = Duration.ofMillis(50);
    static String bootstrap;
    static String topic;

    public static void main(String[] args) throws Exception {
        bootstrap = args[0];
        topic = args[2];
        switch (args[1]) {
            case "produce" -> produce(args[3]);
            case "read" -> read(args[3]);
            case "group" -> group(args[3], args[4], Integer.parseInt(args[5]));
            case "transact" -> transact(args[3]);
            case "admin" -> admin();
            default -> throw new IllegalArgumentException(args[1]);
        }
    }

    static Map<String, Object> config(Map<String, Object> settings) {
        var config = new HashMap<>(settings);
        config.put("bootstrap.servers", bootstrap);
        return config;
    }

    static KafkaProducer<String, String> producer(Map<String, Object> settings) {
        var config = config(settings);
        return new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
    }

    static KafkaConsumer<String, String> consumer(Map<String, Object> settings) {
        var config = config(settings);
        config.putAll(Map.of("auto.offset.reset", "earliest", "enable.auto.commit", false));
        return new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
    }

    /** Sends each line of standard input with idempotence, and prints the offsets of them all. */
    static void produce(String codec) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        var sent = new ArrayList<Future<RecordMetadata>>();
        Map<String, Object> settings = Map.of("compression.type", codec, "enable.idempotence", true);
        try (var producer = producer(settings)) {
            for (String line; (line = input.readLine()) != null; ) {
                sent.add(producer.send(new ProducerRecord<>(topic, line)));
            }
            for (var acknowledgement : sent) {
                System.out.println(acknowledgement.get().offset());
            }
        }
    }

    /** Prints every value of partition 0 that the isolation level shows. */
    static void read(String isolation) {
        var partition = new TopicPartition(topic, 0);
        try (var consumer = consumer(Map.of("isolation.level", isolation))) {
            consumer.assign(List.of(partition));
            long end = consumer.endOffsets(List.of(partition)).get(partition);
            while (consumer.position(partition) < end) {
                consumer.poll(POLL).forEach(record -> System.out.println(record.value()));
            }
        }
    }

    /**
     * Two members share a topic of four partitions. Once the group is balanced, 40 records are
     * written, numbered from `first`. Prints MEMBER:PARTITION:VALUE for each record, and commits.
     */
    static void group(String group, String protocol, int first) {
        Map<String, Object> settings = Map.of("group.id", group, "group.protocol", protocol);
        try (var left = consumer(settings); var right = consumer(settings)) {
            var members = List.of(left, right);
            members.forEach(member -> member.subscribe(List.of(topic)));
            int read = 0;
            while (left.assignment().size() != 2 || right.assignment().size() != 2) {
                read += poll(members);
            }
            try (var producer = producer(Map.of())) {
                for (int n = first; n < first + 40; n++) {
                    producer.send(new ProducerRecord<>(topic, n % 4, null, String.valueOf(n)));
                }
            }
            while (read < 40) {
                read += poll(members);
            }
            members.forEach(KafkaConsumer::commitSync);
        }
    }

    static int poll(List<KafkaConsumer<String, String>> members) {
        int count = 0;
        for (int member = 0; member < members.size(); member++) {
            for (var record : members.get(member).poll(POLL)) {
                System.out.println(member + ":" + record.partition() + ":" + record.value());
                count++;
            }
        }
        return count;
    }

    /** Commits offset 1 and aborts offset 2. A successor then fences the producer at offset 3. */
    static void transact(String name) {
        Map<String, Object> settings = Map.of("transactional.id", name);
        try (var producer = producer(settings);
                var successor = producer(settings);
                var consumer = consumer(Map.of("group.id", name))) {
            producer.initTransactions();
            begin(producer, consumer, "committed", 1);
            producer.commitTransaction();
            begin(producer, consumer, "aborted", 2);
            producer.abortTransaction();
            begin(producer, consumer, "fenced", 3);
            successor.initTransactions();
            try {
                producer.commitTransaction();
            } catch (ProducerFencedException expected) {
                System.out.println("fenced");
            }
            var partition = new TopicPartition(topic, 0);
            System.out.println(consumer.committed(Set.of(partition)).get(partition).offset());
        }
    }

    static void begin(
            KafkaProducer<String, String> producer,
            KafkaConsumer<String, String> consumer,
            String value,
            long offset) {
        producer.beginTransaction();
        producer.send(new ProducerRecord<>(topic, value));
        var offsets = Map.of(new TopicPartition(topic, 0), new OffsetAndMetadata(offset));
        producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
        producer.flush();
    }

    /** Grows and reconfigures the topic, creates TOPIC-new, and prints what the cluster reports. */
    static void admin() throws Exception {
        try (var admin = Admin.create(config(Map.of()))) {
            var cluster = admin.describeCluster();
            System.out.println(cluster.clusterId().get() + " " + cluster.nodes().get().size());

            var described = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
            System.out.println(described.partitions().get(0).replicas().size());
            var partition = new TopicPartition(topic, 0);
            var latest = admin.listOffsets(Map.of(partition, OffsetSpec.latest()));
            System.out.println(latest.partitionResult(partition).get().offset());

            var created = new NewTopic(topic + "-new", 2, (short) 2);
            var creation = admin.createTopics(List.of(created));
            System.out.println(creation.numPartitions(created.name()).get());
            admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(5))).all().get();
            var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
            var entry = new ConfigEntry("retention.ms", "123456");
            var change = new AlterConfigOp(entry, AlterConfigOp.OpType.SET);
            admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
        }
    }
}
