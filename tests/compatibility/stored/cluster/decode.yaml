# As release 0.1.0 left it on an API server: suspended, after decode was scaled to 3. Never edit it.
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations: {deployment.kubernetes.io/revision: '1', epd.dev/record: '{"defaultImage":"registry.example/epd:7","keyId":"a8cce433001a6500","revision":1,"since":"2026-12-25T22:15:18Z","spec":{"decode":{},"encoder":{},"encoderCache":{"crossEncoderCache":{"enabled":true}},"model":{"name":"/models/qwen"},"prefill":{"parallelism":{"data":2}},"security":{"cacheKeySecretRef":{"key":"key","name":"cache"}}},"template":{"metadata":{"annotations":{"epd.dev/cache-key-id":"a8cce433001a6500","epd.dev/encoder-connector":"bundled","epd.dev/pools":"encoder,prefill,decode"},"labels":{"app.kubernetes.io/component":"decode","app.kubernetes.io/instance":"qwen","app.kubernetes.io/managed-by":"epd-operator","app.kubernetes.io/name":"epd-cluster","epd.dev/cluster":"qwen","epd.dev/fingerprint":"92ef3fa6c7766d2e","epd.dev/role":"decode"}},"spec":{"automountServiceAccountToken":false,"containers":[{"args":["/models/qwen","--host=$(VLLM_HOST_IP)","--served-model-name","/models/qwen","--dtype=auto","--tensor-parallel-size=1","--data-parallel-size=1","--pipeline-parallel-size=1","--port=8000","--shutdown-timeout=120","--middleware=epd_connector.RequireClusterKey","--ec-transfer-config={\"ec_role\":\"ec_consumer\",\"ec_connector\":\"EPDEncoderConnector\",\"ec_connector_module_path\":\"epd_connector\",\"ec_connector_extra_config\":{\"port\":14579,\"buffer_size\":1073741824,\"control_timeout\":30.0,\"transfer_timeout\":60.0,\"lease_timeout\":300.0,\"encrypt\":false,\"fingerprint\":\"92ef3fa6c7766d2e\"}}","--kv-transfer-config={\"kv_role\":\"kv_consumer\",\"kv_connector\":\"EPDKVConnector\",\"kv_connector_module_path\":\"epd_connector\",\"kv_load_failure_policy\":\"recompute\",\"kv_connector_extra_config\":{\"port\":5600,\"buffer_size\":1073741824,\"control_timeout\":30.0,\"transfer_timeout\":60.0,\"lease_timeout\":120.0,\"encrypt\":false,\"fingerprint\":\"92ef3fa6c7766d2e\"}}","--disable-access-log-for-endpoints=/health,/metrics"],"command":["vllm","serve"],"env":[{"name":"EPD_CACHE_KEY","valueFrom":{"secretKeyRef":{"key":"a8cce433001a6500","name":"qwen-keyring"}}},{"name":"VLLM_HOST_IP","valueFrom":{"fieldRef":{"fieldPath":"status.podIP"}}},{"name":"PYTHONPATH","value":"/epd/connector"},{"name":"HOME","value":"/epd/home"},{"name":"TMPDIR","value":"/tmp"},{"name":"USER","value":"vllm"}],"image":"vllm/vllm-openai:v0.35.0","lifecycle":{"preStop":{"sleep":{"seconds":5}}},"livenessProbe":{"failureThreshold":6,"httpGet":{"path":"/health","port":8000},"periodSeconds":10,"timeoutSeconds":10},"name":"vllm","ports":[{"containerPort":8000,"name":"http","protocol":"TCP"}],"readinessProbe":{"failureThreshold":3,"httpGet":{"path":"/health","port":8000},"periodSeconds":5,"timeoutSeconds":5},"resources":{"limits":{"nvidia.com/gpu":"1"}},"securityContext":{"allowPrivilegeEscalation":false,"capabilities":{"drop":["ALL"]},"readOnlyRootFilesystem":true},"startupProbe":{"failureThreshold":900,"httpGet":{"path":"/health","port":8000},"periodSeconds":2,"timeoutSeconds":5},"terminationMessagePolicy":"FallbackToLogsOnError","volumeMounts":[{"mountPath":"/epd/connector","name":"connector","readOnly":true},{"mountPath":"/epd/home","name":"home"},{"mountPath":"/tmp","name":"tmp"},{"mountPath":"/dev/shm","name":"shm"}]}],"enableServiceLinks":false,"initContainers":[{"command":["python3","-m","epd_connector.install","/epd/connector"],"image":"registry.example/epd:7","name":"connector","resources":{"limits":{"cpu":"100m","memory":"64Mi"},"requests":{"cpu":"100m","memory":"64Mi"}},"securityContext":{"allowPrivilegeEscalation":false,"capabilities":{"drop":["ALL"]},"readOnlyRootFilesystem":true},"terminationMessagePolicy":"FallbackToLogsOnError","volumeMounts":[{"mountPath":"/epd/connector","name":"connector"}]}],"securityContext":{"runAsGroup":0,"runAsNonRoot":true,"runAsUser":2000,"seccompProfile":{"type":"RuntimeDefault"}},"shareProcessNamespace":true,"terminationGracePeriodSeconds":140,"topologySpreadConstraints":[{"labelSelector":{"matchLabels":{"epd.dev/cluster":"qwen","epd.dev/role":"decode"}},"maxSkew":1,"topologyKey":"kubernetes.io/hostname","whenUnsatisfiable":"ScheduleAnyway"}],"volumes":[{"emptyDir":{},"name":"connector"},{"emptyDir":{},"name":"home"},{"emptyDir":{},"name":"tmp"},{"emptyDir":{"medium":"Memory","sizeLimit":"1Gi"},"name":"shm"}]}}}', epd.dev/resume-replicas: '3'}
  creationTimestamp: '2026-12-25T22:15:20Z'
  generation: 3
  labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: qwen, app.kubernetes.io/managed-by: epd-operator, app.kubernetes.io/name: epd-cluster, epd.dev/cluster: qwen, epd.dev/role: decode}
  name: qwen-decode
  namespace: test-0
  ownerReferences:
  - {apiVersion: epd.dev/v1alpha1, blockOwnerDeletion: true, controller: true, kind: EPDCluster, name: qwen, uid: f741c6fa-e7f1-4e0d-8211-91cbec535446}
  resourceVersion: '534'
  uid: bd8b49a9-a0b6-45b0-b939-e412b91cd71d
spec:
  progressDeadlineSeconds: 2540
  replicas: 0
  revisionHistoryLimit: 10
  selector:
    matchLabels: {epd.dev/cluster: qwen, epd.dev/role: decode}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    type: RollingUpdate
  template:
    metadata:
      annotations: {epd.dev/cache-key-id: a8cce433001a6500, epd.dev/encoder-connector: bundled, epd.dev/pools: 'encoder,prefill,decode'}
      creationTimestamp: null
      labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: qwen, app.kubernetes.io/managed-by: epd-operator, app.kubernetes.io/name: epd-cluster, epd.dev/cluster: qwen, epd.dev/fingerprint: 92ef3fa6c7766d2e, epd.dev/role: decode}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [/models/qwen, --host=$(VLLM_HOST_IP), --served-model-name, /models/qwen, --dtype=auto, --tensor-parallel-size=1, --data-parallel-size=1, --pipeline-parallel-size=1, --port=8000, --shutdown-timeout=120, --middleware=epd_connector.RequireClusterKey, '--ec-transfer-config={"ec_role":"ec_consumer","ec_connector":"EPDEncoderConnector","ec_connector_module_path":"epd_connector","ec_connector_extra_config":{"port":14579,"buffer_size":1073741824,"control_timeout":30.0,"transfer_timeout":60.0,"lease_timeout":300.0,"encrypt":false,"fingerprint":"92ef3fa6c7766d2e"}}', '--kv-transfer-config={"kv_role":"kv_consumer","kv_connector":"EPDKVConnector","kv_connector_module_path":"epd_connector","kv_load_failure_policy":"recompute","kv_connector_extra_config":{"port":5600,"buffer_size":1073741824,"control_timeout":30.0,"transfer_timeout":60.0,"lease_timeout":120.0,"encrypt":false,"fingerprint":"92ef3fa6c7766d2e"}}', '--disable-access-log-for-endpoints=/health,/metrics']
        command: [vllm, serve]
        env:
        - name: EPD_CACHE_KEY
          valueFrom:
            secretKeyRef: {key: a8cce433001a6500, name: qwen-keyring}
        - name: VLLM_HOST_IP
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: status.podIP}
        - {name: PYTHONPATH, value: /epd/connector}
        - {name: HOME, value: /epd/home}
        - {name: TMPDIR, value: /tmp}
        - {name: USER, value: vllm}
        image: vllm/vllm-openai:v0.35.0
        imagePullPolicy: IfNotPresent
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        livenessProbe:
          failureThreshold: 6
          httpGet: {path: /health, port: 8000, scheme: HTTP}
          periodSeconds: 10
          successThreshold: 1
          timeoutSeconds: 10
        name: vllm
        ports:
        - {containerPort: 8000, name: http, protocol: TCP}
        readinessProbe:
          failureThreshold: 3
          httpGet: {path: /health, port: 8000, scheme: HTTP}
          periodSeconds: 5
          successThreshold: 1
          timeoutSeconds: 5
        resources:
          limits: {nvidia.com/gpu: '1'}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 900
          httpGet: {path: /health, port: 8000, scheme: HTTP}
          periodSeconds: 2
          successThreshold: 1
          timeoutSeconds: 5
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {mountPath: /epd/connector, name: connector, readOnly: true}
        - {mountPath: /epd/home, name: home}
        - {mountPath: /tmp, name: tmp}
        - {mountPath: /dev/shm, name: shm}
      dnsPolicy: ClusterFirst
      enableServiceLinks: false
      initContainers:
      - command: [python3, -m, epd_connector.install, /epd/connector]
        image: registry.example/epd:7
        imagePullPolicy: IfNotPresent
        name: connector
        resources:
          limits: {cpu: 100m, memory: 64Mi}
          requests: {cpu: 100m, memory: 64Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          readOnlyRootFilesystem: true
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {mountPath: /epd/connector, name: connector}
      restartPolicy: Always
      schedulerName: default-scheduler
      securityContext:
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile: {type: RuntimeDefault}
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 140
      topologySpreadConstraints:
      - labelSelector:
          matchLabels: {epd.dev/cluster: qwen, epd.dev/role: decode}
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - emptyDir: {}
        name: connector
      - emptyDir: {}
        name: home
      - emptyDir: {}
        name: tmp
      - emptyDir: {medium: Memory, sizeLimit: 1Gi}
        name: shm
status:
  conditions:
  - {lastTransitionTime: '2026-12-25T22:15:20Z', lastUpdateTime: '2026-12-25T22:15:22Z', message: ReplicaSet "qwen-decode-7b8948c6b8" has successfully progressed., reason: NewReplicaSetAvailable, status: 'True', type: Progressing}
  - {lastTransitionTime: '2026-12-25T22:15:27Z', lastUpdateTime: '2026-12-25T22:15:27Z', message: Deployment has minimum availability., reason: MinimumReplicasAvailable, status: 'True', type: Available}
  observedGeneration: 3
