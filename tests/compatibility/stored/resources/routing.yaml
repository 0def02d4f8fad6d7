# Latency targets, and the choice of paths.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: routing}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  prefill: {}
  decode: {}
  slo: {ttft: 1s, tpot: 50ms}
  router: {split: always}
