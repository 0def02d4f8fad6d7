# An interactive product and a nightly batch job on one cluster. Make each tenant's Secret, with one key a line:
#   kubectl create secret generic chat-keys --from-literal=keys="$(openssl rand -hex 32)"
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: qwen}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct, servedNames: [qwen], maxModelLen: 16384}
  decode: {replicas: 3}  # with fewer, no engine is kept for chat
  slo: {ttft: 1s, tpot: 50ms}
  router:
    tenants:
      - {name: chat, apiKeySecretRef: {name: chat-keys, key: keys}, priority: 10}
      - {name: batch, apiKeySecretRef: {name: batch-keys, key: keys}, priority: -10}
      - {name: default, maxInFlight: 64}  # the key in qwen-api-key
