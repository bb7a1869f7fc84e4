{{- /*
The first API replica stores its generated certificate here. The manifest declares no data, so every render is
identical, and neither an upgrade nor a GitOps sync overwrites the certificate.
*/ -}}
{{- if and .Values.api.enabled (not .Values.api.tlsSecretName) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "rackline.api.generatedSecretName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rackline.labels" . | nindent 4 }}
type: Opaque
{{- end }}
