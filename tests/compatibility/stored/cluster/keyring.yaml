# As release 0.1.0 left it on an API server: suspended, after decode was scaled to 3. Never edit it.
apiVersion: v1
data: {a8cce433001a6500: dGhlIGtleSB0aGF0IHRoZSBmaXh0dXJlcyB3ZXJlIG1hZGUgd2l0aA==}
kind: Secret
metadata:
  creationTimestamp: '2026-12-25T22:15:18Z'
  labels: {app.kubernetes.io/component: keyring, app.kubernetes.io/instance: qwen, app.kubernetes.io/managed-by: epd-operator, app.kubernetes.io/name: epd-cluster, epd.dev/cluster: qwen, epd.dev/role: keyring}
  name: qwen-keyring
  namespace: test-0
  ownerReferences:
  - {apiVersion: epd.dev/v1alpha1, blockOwnerDeletion: true, controller: true, kind: EPDCluster, name: qwen, uid: f741c6fa-e7f1-4e0d-8211-91cbec535446}
  resourceVersion: '283'
  uid: 724695a8-f90c-4bee-8dca-7c18faad7f60
type: Opaque
