# As release 0.1.0 left it on an API server: suspended, after decode was scaled to 3. Never edit it.
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations: {deployment.kubernetes.io/revision: '1', epd.dev/record: '{"defaultImage":"registry.example/epd:7","keyId":"a8cce433001a6500","revision":1,"since":"2026-12-25T22:15:18Z","spec":{"decode":{},"encoder":{},"encoderCache":{"crossEncoderCache":{"enabled":true}},"model":{"name":"/models/qwen"},"prefill":{"parallelism":{"data":2}},"security":{"cacheKeySecretRef":{"key":"key","name":"cache"}}},"template":{"metadata":{"annotations":{"epd.dev/cache-key-id":"a8cce433001a6500"},"labels":{"app.kubernetes.io/component":"router","app.kubernetes.io/instance":"qwen","app.kubernetes.io/managed-by":"epd-operator","app.kubernetes.io/name":"epd-cluster","epd.dev/cluster":"qwen","epd.dev/role":"router"}},"spec":{"containers":[{"command":["python3","-m","epd_router"],"env":[{"name":"EPD_CACHE_KEY","valueFrom":{"secretKeyRef":{"key":"a8cce433001a6500","name":"qwen-keyring"}}},{"name":"EPD_NAMESPACE","valueFrom":{"fieldRef":{"fieldPath":"metadata.namespace"}}},{"name":"EPD_ROUTER_CONFIG","value":"{\"cluster\":\"qwen\",\"roles\":[\"encoder\",\"prefill\",\"decode\"],\"engine_port\":8000,\"control_timeout\":30.0,\"encoder_connector\":\"bundled\",\"encoder_buffer_size\":1073741824,\"api_keys_file\":null,\"cross_encoder_cache\":true,\"shared_storage\":false,\"fallback\":{\"encode\":true,\"prefill\":true,\"decode\":true},\"limits\":{\"max_body_size\":67108864,\"max_total_size\":536870912,\"max_media_items\":64,\"max_in_flight\":1024,\"request_timeout\":600,\"stall_timeout\":120},\"media\":{\"allow_public\":true,\"allowed_hosts\":[]},\"keyring_folder\":\"/epd/keyring\"}"}],"image":"registry.example/epd:7","lifecycle":{"preStop":{"sleep":{"seconds":5}}},"livenessProbe":{"failureThreshold":3,"httpGet":{"path":"/health","port":8000},"periodSeconds":10,"timeoutSeconds":10},"name":"router","ports":[{"containerPort":8000,"name":"http","protocol":"TCP"}],"readinessProbe":{"failureThreshold":3,"httpGet":{"path":"/ready","port":8000},"periodSeconds":2,"timeoutSeconds":5},"resources":{"requests":{"cpu":"100m","memory":"256Mi"}},"securityContext":{"allowPrivilegeEscalation":false,"capabilities":{"drop":["ALL"]},"readOnlyRootFilesystem":true},"startupProbe":{"failureThreshold":120,"httpGet":{"path":"/health","port":8000},"periodSeconds":1,"timeoutSeconds":5},"terminationMessagePolicy":"FallbackToLogsOnError","volumeMounts":[{"mountPath":"/epd/keyring","name":"keyring","readOnly":true}]}],"enableServiceLinks":false,"securityContext":{"runAsGroup":0,"runAsNonRoot":true,"runAsUser":2000,"seccompProfile":{"type":"RuntimeDefault"}},"serviceAccountName":"qwen-router","shareProcessNamespace":true,"terminationGracePeriodSeconds":620,"topologySpreadConstraints":[{"labelSelector":{"matchLabels":{"epd.dev/cluster":"qwen","epd.dev/role":"router"}},"maxSkew":1,"topologyKey":"kubernetes.io/hostname","whenUnsatisfiable":"ScheduleAnyway"}],"volumes":[{"name":"keyring","secret":{"secretName":"qwen-keyring"}}]}}}', epd.dev/resume-replicas: '1'}
  creationTimestamp: '2026-12-25T22:15:19Z'
  generation: 2
  labels: {app.kubernetes.io/component: router, app.kubernetes.io/instance: qwen, app.kubernetes.io/managed-by: epd-operator, app.kubernetes.io/name: epd-cluster, epd.dev/cluster: qwen, epd.dev/role: router}
  name: qwen-router
  namespace: test-0
  ownerReferences:
  - {apiVersion: epd.dev/v1alpha1, blockOwnerDeletion: true, controller: true, kind: EPDCluster, name: qwen, uid: f741c6fa-e7f1-4e0d-8211-91cbec535446}
  resourceVersion: '491'
  uid: ffa303a1-b756-4a7f-ab84-f83bc8a59e70
spec:
  progressDeadlineSeconds: 600
  replicas: 0
  revisionHistoryLimit: 10
  selector:
    matchLabels: {epd.dev/cluster: qwen, epd.dev/role: router}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    type: RollingUpdate
  template:
    metadata:
      annotations: {epd.dev/cache-key-id: a8cce433001a6500}
      creationTimestamp: null
      labels: {app.kubernetes.io/component: router, app.kubernetes.io/instance: qwen, app.kubernetes.io/managed-by: epd-operator, app.kubernetes.io/name: epd-cluster, epd.dev/cluster: qwen, epd.dev/role: router}
    spec:
      containers:
      - command: [python3, -m, epd_router]
        env:
        - name: EPD_CACHE_KEY
          valueFrom:
            secretKeyRef: {key: a8cce433001a6500, name: qwen-keyring}
        - name: EPD_NAMESPACE
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}
        - {name: EPD_ROUTER_CONFIG, value: '{"cluster":"qwen","roles":["encoder","prefill","decode"],"engine_port":8000,"control_timeout":30.0,"encoder_connector":"bundled","encoder_buffer_size":1073741824,"api_keys_file":null,"cross_encoder_cache":true,"shared_storage":false,"fallback":{"encode":true,"prefill":true,"decode":true},"limits":{"max_body_size":67108864,"max_total_size":536870912,"max_media_items":64,"max_in_flight":1024,"request_timeout":600,"stall_timeout":120},"media":{"allow_public":true,"allowed_hosts":[]},"keyring_folder":"/epd/keyring"}'}
        image: registry.example/epd:7
        imagePullPolicy: IfNotPresent
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        livenessProbe:
          failureThreshold: 3
          httpGet: {path: /health, port: 8000, scheme: HTTP}
          periodSeconds: 10
          successThreshold: 1
          timeoutSeconds: 10
        name: router
        ports:
        - {containerPort: 8000, name: http, protocol: TCP}
        readinessProbe:
          failureThreshold: 3
          httpGet: {path: /ready, port: 8000, scheme: HTTP}
          periodSeconds: 2
          successThreshold: 1
          timeoutSeconds: 5
        resources:
          requests: {cpu: 100m, memory: 256Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 120
          httpGet: {path: /health, port: 8000, scheme: HTTP}
          periodSeconds: 1
          successThreshold: 1
          timeoutSeconds: 5
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {mountPath: /epd/keyring, name: keyring, readOnly: true}
      dnsPolicy: ClusterFirst
      enableServiceLinks: false
      restartPolicy: Always
      schedulerName: default-scheduler
      securityContext:
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile: {type: RuntimeDefault}
      serviceAccount: qwen-router
      serviceAccountName: qwen-router
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 620
      topologySpreadConstraints:
      - labelSelector:
          matchLabels: {epd.dev/cluster: qwen, epd.dev/role: router}
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - name: keyring
        secret: {defaultMode: 420, secretName: qwen-keyring}
status:
  conditions:
  - {lastTransitionTime: '2026-12-25T22:15:25Z', lastUpdateTime: '2026-12-25T22:15:25Z', message: Deployment has minimum availability., reason: MinimumReplicasAvailable, status: 'True', type: Available}
  - {lastTransitionTime: '2026-12-25T22:15:19Z', lastUpdateTime: '2026-12-25T22:15:25Z', message: ReplicaSet "qwen-router-697b56458b" has successfully progressed., reason: NewReplicaSetAvailable, status: 'True', type: Progressing}
  observedGeneration: 2
