# The bundled connectors with every setting: on claims with fixed pools, and on the nodes' disks with scaled ones.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: claims}
spec:
  model:
    name: Qwen/Qwen2.5-VL-7B-Instruct
    revision: 0123456789abcdef0123456789abcdef01234567
    servedNames: [qwen, vision]
    dtype: bfloat16
    maxModelLen: 32768
    tokenSecretRef: {name: hub, key: token}
    volume: {claimName: models}
  engine:
    accelerator: nvidia
    image: vllm/vllm-openai:v0.35.0
    args: [--quantization=fp8, --mm-processor-kwargs, '{"max_pixels": 1003520}', --block-size=32]
    env: &env
      - {name: PLAIN, value: $(not expanded)}
      - {name: FROM_SECRET, valueFrom: {secretKeyRef: {name: proxy, key: url, optional: true}}}
      - {name: FROM_MAP, valueFrom: {configMapKeyRef: {name: tuning, key: level, optional: false}}}
      - {name: FROM_POD, valueFrom: {fieldRef: {fieldPath: spec.nodeName, apiVersion: v1}}}
    podTemplate:
      spec:
        tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
        initContainers: [{name: connector, imagePullPolicy: Always}]
        containers: [{name: vllm, imagePullPolicy: Always}]
        volumes: [{name: shm, emptyDir: {sizeLimit: 40Gi}}]
    startupTimeout: 1h
    drainTimeout: 1m30s
    sleep: {enabled: true, level: 2}
    profiler: {enabled: true}
  encoder: &pool
    replicas: 2
    parallelism: {tensor: 1, data: 1, pipeline: 1, nodes: 1}
    resources: {requests: {cpu: 8}, limits: {memory: 96Gi}}
    rollout: {maxSurge: 1, maxUnavailable: 0}
    args: [--max-num-seqs=64]
    env: *env
    podTemplate: {metadata: {labels: {example.com/team: search}}}
  prefill:
    <<: *pool
    parallelism: {tensor: 2, data: 2, pipeline: 1, nodes: 1}
  decode: *pool
  encoderCache:
    connector: bundled
    port: 15000
    bufferSize: 2Gi
    controlTimeout: 20s
    transferTimeout: 45
    leaseTimeout: 4m
    crossEncoderCache: {enabled: true, maxPendingItems: 16, maxPendingSize: 1G, readBufferSize: 268435456}
    sharedStorage: {claimName: embeddings, size: 200Gi, timeout: 5s}
    offload: {ssd: {size: 100Gi, claimName: fast}, hdd: {size: 1Ti, claimName: cold}, timeout: 1500ms}
  kvCache:
    connector: bundled
    port: 6000
    bufferSize: 512Mi
    controlTimeout: 20s
    transferTimeout: 45s
    leaseTimeout: 3m
    offload: {memory: 32Gi, ssd: {size: 500Gi, claimName: fast}, hdd: {size: 4Ti, claimName: cold}, timeout: 20s}
  router:
    replicas: 2
    resources: {requests: {cpu: 500m}, limits: {memory: 2Gi}}
    env: *env
    podTemplate: {spec: {containers: [{name: router, imagePullPolicy: Always}]}}
    apiKeySecretRef: {name: clients, key: keys}
    fallback: {encode: false, prefill: false, decode: false}
    limits:
      {maxBodySize: 32Mi, maxTotalSize: 256Mi, maxMediaItems: 8, maxInFlight: 100, requestTimeout: 5m, stallTimeout: 1m}
    media: {allowPublic: false, allowedHosts: ["media.example:9000"]}
  security:
    cacheKeySecretRef: {name: cache, key: key}
    encryptTransfers: true
    fixedUser: false
    networkPolicy:
      enabled: true
      clientsFrom: &peers
        - namespaceSelector: &selector
            matchLabels: {example.com/team: search}
            matchExpressions: [{key: example.com/stage, operator: In, values: [live]}]
          podSelector: *selector
        - ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/28]}
      metricsFrom: *peers
  runtimeImage: registry.example/epd-operator:0.1.0
  imagePullSecrets: [{name: registry}]
  state: Sleeping
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: host-paths}
spec:
  model: {name: /models/qwen, dtype: half, volume: {hostPath: /mnt/models}}
  engine:
    accelerator: amd
    env:  # both are part of the fingerprint
      - {name: VLLM_KV_CACHE_LAYOUT, valueFrom: {configMapKeyRef: {name: tuning, key: layout}}}
      - {name: VLLM_VIDEO_LOADER_BACKEND, value: opencv}
  encoder: &scaled
    autoscaling: {minReplicas: 0, maxReplicas: 8, targetInFlight: 16, stabilizationWindow: 10m}
  prefill: *scaled
  decode: *scaled
  encoderCache:
    sharedStorage: {hostPath: /mnt/shared, size: 200Gi}
    offload: &tiers {ssd: {size: 100Gi, hostPath: /mnt/fast}, hdd: {size: 1Ti, hostPath: /mnt/cold}}
  kvCache: {offload: *tiers}
