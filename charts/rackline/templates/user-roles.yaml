{{- /* Kubernetes aggregates view into edit, and edit into admin. */ -}}
{{- $read := list "get" "list" "watch" }}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $verbs := dict "view" $read "edit" (concat $read $write) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-%s" (include "rackline.globalName" $) $role | quote }}
  labels:
    {{- include "rackline.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregateToDefaultRoles }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - {apiGroups: [rackline.dev], resources: [trainingjobs], verbs: {{ toJson $verbs }}}
  - {apiGroups: [rackline.dev], resources: [trainingjobs/status], verbs: [get]}
  - {apiGroups: [rackline.dev], resources: [trainingjobs/scale], verbs: {{ eq $role "edit" | ternary "[get, update, patch]" "[get]" }}}
{{- end }}
