// Writes COUNT numbered records to a topic, then reads COUNT in a group, prints them and commits.
//
// Usage: node kafkajs.js BROKER TOPIC GROUP FIRST COUNT
const { CompressionTypes, Kafka, Partitioners, logLevel } = require("kafkajs");

async function main([broker, topic, groupId, first, count]) {
  const kafka = new Kafka({ brokers: [broker], logLevel: logLevel.NOTHING });
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
  const texts = Array.from({ length: count }, (_, n) => String(Number(first) + n));
  const messages = texts.map((text) => ({ key: text, value: text }));
  await producer.connect();
  await producer.send({ topic, messages, compression: CompressionTypes.GZIP });
  await producer.disconnect();

  const consumer = kafka.consumer({ groupId, maxWaitTimeInMs: 100 });
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: true });
  let left = Number(count);
  await new Promise((resolve, reject) => {
    consumer.on(consumer.events.CRASH, (event) => reject(event.payload.error));
    consumer.on(consumer.events.END_BATCH_PROCESS, () => left <= 0 && resolve());
    const eachMessage = async ({ message }) => {
      console.log(message.value.toString());
      left -= 1;
    };
    consumer.run({ eachMessage }).catch(reject);
  });
  await consumer.disconnect();
}

main(process.argv.slice(2)).catch((error) => {
  console.error(error);
  process.exit(1);
});
