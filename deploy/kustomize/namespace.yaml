apiVersion: v1
kind: Namespace
metadata:
  name: epd-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
  # An overlay can move the operator into a namespace that holds clusters, which would go with it.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
