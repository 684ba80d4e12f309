apiVersion: v2
name: penstock
description: A Kafka-compatible broker
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
