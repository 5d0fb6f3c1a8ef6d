apiVersion: v2
name: application
description: An application that takes the sidecar from its named templates
version: 1.0.0
dependencies:
  - {name: dedup-sidecar, version: 0.2.0}
