apiVersion: v2
name: epd-operator
description: A Kubernetes operator for disaggregated multimodal serving on vLLM
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
