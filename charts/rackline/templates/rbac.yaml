{{- /* Each component's rules are grouped. A group with a namespace becomes a Role there, any other a ClusterRole. */ -}}
{{- $namespaces := dict "jobs" .Values.jobNamespace "lease" .Release.Namespace "certificate" .Release.Namespace }}
{{- range $component := include "rackline.components" . | splitList " " }}
{{- $account := printf "%s-%s" (include "rackline.fullname" $) $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "rackline.labels" $ | nindent 4 }}
{{- range $group, $rules := include (printf "rackline.%s.rules" $component) $ | fromYaml }}
{{- $namespace := get $namespaces $group }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s-%s-%s" (include "rackline.globalName" $) $component $group | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rackline.labels" $ | nindent 4 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rackline.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
