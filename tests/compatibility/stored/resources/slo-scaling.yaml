# Pools that are sized to the targets, within a budget.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: slo-scaling}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  slo: {ttft: 1s, tpot: 50ms}
  maxAccelerators: 16
  prefill: {autoscaling: {maxReplicas: 12}}
  decode: {autoscaling: {maxReplicas: 8}}
