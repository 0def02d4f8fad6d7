# A private registry, tainted GPU nodes, cheaper nodes for encoders, API keys, and a proxy on the way out.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: qwen-private}
spec:
  model:
    name: Qwen/Qwen2.5-VL-7B-Instruct
    maxModelLen: 16384
    tokenSecretRef: {name: hugging-face, key: token}
    volume: {claimName: models}
  runtimeImage: registry.example/epd-operator:0.2.0
  imagePullSecrets: [{name: registry}]
  engine:
    image: registry.example/vllm-openai:v0.35.0
    env:
      - {name: HTTPS_PROXY, value: "http://proxy.example:3128"}
      - {name: NO_PROXY, value: "localhost,127.0.0.1,.svc,.cluster.local"}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
        tolerations:
          - {key: example.com/dedicated, value: inference, effect: NoSchedule}
  encoder:
    replicas: 4
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}  # replaces the engines' value
        tolerations:  # added to the engines' list
          - {key: example.com/spot, operator: Exists, effect: NoSchedule}
  decode:
    replicas: 2
    resources:
      requests: {cpu: 8}
      limits: {memory: 64Gi}
  router:
    replicas: 2
    apiKeySecretRef: {name: qwen-clients, key: keys}
    env:
      - {name: HTTPS_PROXY, value: "http://proxy.example:3128"}
    podTemplate:
      metadata:
        labels: {example.com/team: search}
      spec:
        nodeSelector: {example.com/pool: general}
