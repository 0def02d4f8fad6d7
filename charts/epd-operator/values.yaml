# The image built from the project's Containerfile. None is published: build it, and push it where your nodes can pull.
# It runs the operator, and is the router and connector image of every EPDCluster that sets no runtimeImage.
image:
  repository: epd-operator
  tag: ""  # empty: the chart's appVersion
  pullPolicy: IfNotPresent

# For the operator's own pod, as [{name: SECRET}]. Each EPDCluster has its own imagePullSecrets.
imagePullSecrets: []

crd:
  # Turn off if you apply crds/ yourself. Uninstalling the chart never deletes the CRD.
  install: true

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

nodeSelector: {}
tolerations: []
