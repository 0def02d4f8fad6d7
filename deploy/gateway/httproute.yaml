# Publishes the cluster of examples/e-p-d.yaml through a Gateway.
# Defaults are spelt out, so that the stored object equals this one.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: public, namespace: gateways}
  hostnames: [qwen.example.com]
  rules:
    # Not /, which would publish /metrics.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: "", kind: Service, name: qwen, port: 8000, weight: 1}
      # None, as a gateway's default can cut a long answer. The router has limits.requestTimeout.
      timeouts: {request: 0s}
