apiVersion: v2
name: epd-cluster
description: One EPDCluster, which serves a multimodal model on disaggregated vLLM. It needs the epd-operator chart
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
