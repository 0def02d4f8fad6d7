# As release 0.1.0 left it on an API server: suspended, after decode was scaled to 3. Never edit it.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata:
  annotations: {kubectl.kubernetes.io/last-applied-configuration: '{"apiVersion":"epd.dev/v1alpha1","kind":"EPDCluster","metadata":{"annotations":{},"name":"qwen","namespace":"test-0"},"spec":{"decode":{},"encoder":{},"encoderCache":{"crossEncoderCache":{"enabled":true}},"model":{"name":"/models/qwen"},"prefill":{"parallelism":{"data":2}},"security":{"cacheKeySecretRef":{"key":"key","name":"cache"}},"state":"Suspended"}}

      '}
  creationTimestamp: '2026-12-25T22:15:12Z'
  generation: 2
  name: qwen
  namespace: test-0
  resourceVersion: '535'
  uid: f741c6fa-e7f1-4e0d-8211-91cbec535446
spec:
  decode: {}
  encoder: {}
  encoderCache:
    crossEncoderCache: {enabled: true}
  model: {name: /models/qwen}
  prefill:
    parallelism: {data: 2}
  security:
    cacheKeySecretRef: {key: key, name: cache}
  state: Suspended
status:
  conditions:
  - {lastTransitionTime: '2026-12-25T22:15:18Z', message: 'spec.model.name: is on none of the pods'' volumes, so only epd run can find it; add spec.model.volume, which is mounted at /models', observedGeneration: 2, reason: ValidWithWarnings, status: 'True', type: Valid}
  - {lastTransitionTime: '2026-12-25T22:15:33Z', message: No pod runs. Volumes and keys are kept., observedGeneration: 2, reason: Suspended, status: 'True', type: Ready}
  - {lastTransitionTime: '2026-12-25T22:15:33Z', message: The latest spec is rolled out., observedGeneration: 2, reason: Complete, status: 'False', type: Progressing}
  - {lastTransitionTime: '2026-12-25T22:15:28Z', message: No fault is known., observedGeneration: 2, reason: NoFault, status: 'False', type: Degraded}
  - {lastTransitionTime: '2026-12-25T22:15:18Z', message: The decode pool has no pod that serves., observedGeneration: 2, reason: Pending, status: Unknown, type: TransfersVerified}
  connectors: {encoderCache: bundled, kvCache: bundled}
  endpoint: http://qwen.test-0.svc:8000/v1
  observedGeneration: 2
  pods: E:0/0 P:0/0 D:0/0 R:0/0
  pools:
    decode: {readyReplicas: 0, readyRevision: 1, replicas: 0, revision: 1, runtimeImage: 'registry.example/epd:7', updatedReplicas: 0}
    encoder: {readyReplicas: 0, readyRevision: 1, replicas: 0, revision: 1, runtimeImage: 'registry.example/epd:7', updatedReplicas: 0}
    prefill: {readyReplicas: 0, readyRevision: 1, replicas: 0, revision: 1, runtimeImage: 'registry.example/epd:7', updatedReplicas: 0}
  router: {readyReplicas: 0, readyRevision: 1, replicas: 0, revision: 1, runtimeImage: 'registry.example/epd:7', updatedReplicas: 0}
  topology: E/P/D
