apiVersion: v2
name: dedup-sidecar
description: Deduplicates, aggregates and fingerprints logs beside Fluent Bit or Vector, per tenant and in bounded memory
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
keywords: [logging, deduplication, fluent-bit, vector, opentelemetry]
annotations:
  licenses: Apache-2.0
