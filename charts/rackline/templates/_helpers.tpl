{{/* Truncated so that the longest suffix fits within a Service's 63 characters. */}}
{{- define "rackline.fullname" -}}
{{- ternary .Release.Name (printf "%s-rackline" .Release.Name) (contains "rackline" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects outside the release's namespace, where releases of the same name would collide. */}}
{{- define "rackline.globalName" -}}
{{- printf "%s:%s" .Release.Namespace (include "rackline.fullname" .) -}}
{{- end -}}

{{- define "rackline.selectorLabels" -}}
app.kubernetes.io/name: rackline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "rackline.labels" -}}
{{ include "rackline.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* The enabled components, separated by spaces. */}}
{{- define "rackline.components" -}}
operator{{ if .Values.api.enabled }} api{{ end }}
{{- end -}}

{{- define "rackline.image" -}}
{{- $repository := required "set image.repository to where you pushed Rackline's image (see docs/install.md)" .Values.image.repository -}}
{{- if .Values.image.digest -}}
{{ $repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}

{{/* Pod spec fields common to all the chart's pods. */}}
{{- define "rackline.podDefaults" -}}
{{- /* A Service named rackline would otherwise set RACKLINE_PORT. */ -}}
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "rackline.containerDefaults" -}}
image: {{ include "rackline.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}
