# Authentication, the limits on pixels, and how long new pods must stay up.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: guards}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  encoder: {rollout: {minReady: 10s}}
  prefill: {rollout: {minReady: 1m}}
  decode: {rollout: {minReady: 90}}
  router:
    auth: none
    limits: {maxImagePixels: 20000000, maxRequestPixels: 100000000}
