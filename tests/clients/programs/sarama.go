// Writes COUNT numbered records to a topic, then reads COUNT in a group, prints them and commits.
//
// Usage: sarama BROKER TOPIC GROUP FIRST COUNT
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync/atomic"

	"github.com/Shopify/sarama"
)

type reader struct {
	left int64
	done func()
}

func (*reader) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*reader) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (r *reader) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(string(message.Value))
		session.MarkMessage(message, "")
		if atomic.AddInt64(&r.left, -1) == 0 {
			r.done()
		}
	}
	return nil
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	brokers, topic, name := os.Args[1:2], os.Args[2], os.Args[3]
	first, count := must(strconv.Atoi(os.Args[4])), must(strconv.Atoi(os.Args[5]))
	config := sarama.NewConfig()
	config.Version = sarama.V2_1_0_0
	config.Producer.Return.Successes = true
	config.Producer.Compression = sarama.CompressionSnappy
	config.Consumer.Offsets.Initial = sarama.OffsetOldest

	producer := must(sarama.NewSyncProducer(brokers, config))
	for n := first; n < first+count; n++ {
		text := sarama.StringEncoder(strconv.Itoa(n))
		_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: topic, Key: text, Value: text})
		check(err)
	}
	check(producer.Close())

	group := must(sarama.NewConsumerGroup(brokers, name, config))
	running, done := context.WithCancel(context.Background())
	handler := &reader{int64(count), done}
	for running.Err() == nil {
		check(group.Consume(running, []string{topic}, handler))
	}
	check(group.Close())
}
