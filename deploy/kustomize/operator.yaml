# Made by `make kustomize` from charts/epd-operator. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: epd-operator
  namespace: "epd-system"
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: epd-operator
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
rules:
  # To follow the resources. The operator never writes their spec.
  - apiGroups: [epd.dev]
    resources: [epdclusters]
    verbs: [get, list, watch]
  # To write the status.
  - apiGroups: [epd.dev]
    resources: [epdclusters/status]
    verbs: [patch]
  # Some API servers ask for this before they accept an owner reference with blockOwnerDeletion.
  - apiGroups: [epd.dev]
    resources: [epdclusters/finalizers]
    verbs: [update]
  # For the pools and the routers. It deletes only those that a spec no longer calls for.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  # To wake one that has backed off after a quota refused its pod.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, patch]
  # For a cluster's Services, and the ConfigMap with its model's commit.
  - apiGroups: [""]
    resources: [services, configmaps]
    verbs: [get, list, watch, create, patch, delete]
  # For engines that span nodes.
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get, list, watch, create, patch, delete]
  # For the model's download.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  # To limit who reaches the engines and the routers.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  # To keep a cluster serving while nodes are drained.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # For the routers. It deletes none, but strict API servers let only those adopt an object who may delete it.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  # To let the routers list and watch their namespace's pods. `delete` is only for adoption.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  # To make and read a cluster's keys, and to check the Secrets that its spec names. `delete` is only for adoption.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, delete]
  # For the status, and to mark pods that sleep, are idlest or are on trial.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # For a pod that has loaded another commit of the model than its peers.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # To record what it does.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Kubernetes passes the rules of view on to edit, and those of edit on to admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: epd-operator-view
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [epd.dev]
    resources: [epdclusters, epdclusters/status]
    verbs: [get, list, watch]
---
# Not the status: the operator runs the spec that it keeps there without checking it again.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: epd-operator-edit
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [epd.dev]
    resources: [epdclusters]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: epd-operator
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: epd-operator
subjects:
  - kind: ServiceAccount
    name: epd-operator
    namespace: "epd-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: epd-operator-lease
  namespace: "epd-system"
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
rules:
  # To elect the leader. Kubernetes cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To stay the leader, or to take over.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [epd-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: epd-operator-lease
  namespace: "epd-system"
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: epd-operator-lease
subjects:
  - kind: ServiceAccount
    name: epd-operator
    namespace: "epd-system"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: epd-operator
  namespace: "epd-system"
  labels:
    app.kubernetes.io/name: epd-operator
    app.kubernetes.io/instance: "epd-operator"
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 1
  # The old leader works until a new pod is healthy, and gives up the Lease as it stops.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: epd-operator
      app.kubernetes.io/instance: "epd-operator"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: epd-operator
        app.kubernetes.io/name: epd-operator
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: epd-operator
      enableServiceLinks: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: epd-operator
              app.kubernetes.io/instance: "epd-operator"
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "build-your-own.invalid/epd-operator:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [python3, -m, epd_operator.controller]
          args:
            - "--runtime-image=build-your-own.invalid/epd-operator:0.2.0"
            - --health-address=$(POD_IP)
            - --own-namespace=$(POD_NAMESPACE)
            - --lease=epd-operator
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {apiVersion: v1, fieldPath: status.podIP}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}
          ports:
            - {name: health, containerPort: 8080, protocol: TCP}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
