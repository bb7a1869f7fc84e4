{{- if .Values.ingress.enabled }}
{{- if not .Values.api.enabled }}{{ fail "ingress.enabled needs api.enabled" }}{{ end }}
{{- $host := required "set ingress.host to the dashboard's host name" .Values.ingress.host | quote }}
{{- $annotations := .Values.ingress.annotations | default dict }}
{{- $annotations = merge (dict) $annotations (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "rackline.fullname" . }}-api
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rackline.labels" . | nindent 4 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ $host }}]
      {{- with .Values.ingress.tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "rackline.fullname" . }}-api
                port: {name: https}
{{- end }}
