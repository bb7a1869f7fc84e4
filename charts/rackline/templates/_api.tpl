{{- define "rackline.api.args" -}}
- serve
{{- if .Values.api.tlsSecretName }}
- --tls-cert=/etc/rackline/tls/tls.crt
- --tls-key=/etc/rackline/tls/tls.key
{{- else }}
{{- $service := printf "%s-api" (include "rackline.fullname" .) }}
- --tls-port=8443
- --tls-secret={{ include "rackline.api.generatedSecretName" . }}
- --tls-dns-name={{ $service }}
{{- range $suffix := list "" ".svc" ".svc.cluster.local" }}
- --tls-dns-name={{ $service }}.{{ $.Release.Namespace }}{{ $suffix }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "rackline.api.generatedSecretName" -}}
{{ include "rackline.fullname" . }}-api-generated-tls
{{- end -}}

{{- define "rackline.api.rules" -}}
{{- /* Only the cache and the generated certificate need permissions. Writes, logs and events use the caller's own token. */ -}}
jobs:
  - {apiGroups: [rackline.dev], resources: [trainingjobs], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- if not .Values.api.tlsSecretName }}
{{- /* No `create`: RBAC cannot limit it to one name, and it would allow ServiceAccount token Secrets. */}}
certificate:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "rackline.api.generatedSecretName" . }}]
    verbs: [get, update]
{{- end }}
{{- end -}}
