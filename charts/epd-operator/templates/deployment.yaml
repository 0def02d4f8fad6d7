apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "epd-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "epd-operator.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run at once. Clusters keep serving while none does.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "epd-operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "epd-operator.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "epd-operator.name" . }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "epd-operator.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python3, -m, epd_operator.controller]
          args:
            - {{ printf "--runtime-image=%s" (include "epd-operator.image" .) | quote }}
            - --health-address=$(POD_IP)
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: health, containerPort: 8080, protocol: TCP}
          resources: {{- toYaml .Values.resources | nindent 12 }}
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
