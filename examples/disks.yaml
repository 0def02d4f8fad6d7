# Each image is encoded once, and each prompt prefilled once, across restarts and replicas.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: qwen-disks}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  encoder: {replicas: 2}
  prefill: {}
  decode: {}
  encoderCache:
    crossEncoderCache: {enabled: true}
    sharedStorage: {claimName: embeddings, size: 200Gi}
    # An emptyDir outlives a crash, but not a rollout.
    offload: {ssd: {size: 100Gi}}
  kvCache:
    offload:
      memory: 32Gi
      ssd: {size: 500Gi}  # which each prefill pod asks of its node, as ephemeral-storage
      hdd: {size: 2Ti, claimName: cold}
