# What `epd plan` starts from: a model and its latency targets. It fills in the pools; see docs/planning.md.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: qwen}
spec:
  model: {name: Qwen/Qwen3-VL-32B-Instruct, maxModelLen: 32768}
  slo: {ttft: 1s, tpot: 50ms}
  decode: {}
