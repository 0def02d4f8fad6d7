# Tenants, with the settings of the default one.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: tenants}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  decode: {}
  router:
    tenants:
      - {name: batch, apiKeySecretRef: {name: batch, key: keys}, priority: -10, maxInFlight: 256}
      - {name: default, priority: 10, maxInFlight: 64}
