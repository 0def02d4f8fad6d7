# A model too large for one node: each prefill and decode engine has 8 GPUs on each of two.
# It needs LeaderWorkerSet in the cluster.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: qwen-two-nodes}
spec:
  model: {name: Qwen/Qwen3-VL-235B-A22B-Instruct}
  encoder: {replicas: 2}
  prefill: {replicas: 1, parallelism: {tensor: 16, nodes: 2}}
  decode: {replicas: 1, parallelism: {tensor: 16, nodes: 2}}
