{{- define "epd-operator.name" -}}
{{- if contains "epd-operator" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-epd-operator{{ end }}
{{- end }}

{{- define "epd-operator.image" -}}
{{- if kindIs "float64" .Values.image.tag }}{{ fail "image.tag must be text; put it in quotes" }}{{ end -}}
{{- $hint := "No image of epd-operator is published. Build its Containerfile, push it, and add --set image.repository=REGISTRY/epd-operator" -}}
{{ required $hint .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- /* Not .Chart.Name, which an alias changes: each cluster's NetworkPolicy admits the operator by this name. */}}
{{- define "epd-operator.selector" -}}
app.kubernetes.io/name: epd-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "epd-operator.labels" -}}
{{ include "epd-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* Takes (list CHART LABELS). The user's labels cannot replace the chart's, which selectors depend on. */}}
{{- define "epd-operator.labelsWith" -}}
{{ merge (include "epd-operator.labels" (first .) | fromYaml) (last . | default dict) | toYaml }}
{{- end }}
