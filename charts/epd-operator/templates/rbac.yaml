apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "epd-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "epd-operator.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "epd-operator.name" . }}
  labels: {{- include "epd-operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [epd.dev]
    resources: [epdclusters]
    verbs: [get, list, watch]
  - apiGroups: [epd.dev]
    resources: [epdclusters/status]
    verbs: [patch]
  # Some API servers ask for this before they accept an owner reference with blockOwnerDeletion.
  - apiGroups: [epd.dev]
    resources: [epdclusters/finalizers]
    verbs: [update]
  # Only a removed pool's children are ever deleted. The garbage collector does the rest.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch]
  # For the cache key. The operator cannot list, change or delete a Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  # Routers need this, and the operator can grant only what it holds.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "epd-operator.name" . }}
  labels: {{- include "epd-operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "epd-operator.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "epd-operator.name" . }}
    namespace: {{ .Release.Namespace | quote }}
