{{- $name := include "rackline.fullname" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rackline.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "rackline.podDefaults" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  nodeSelector: {{ toJson .Values.operator.nodeSelector }}
  tolerations: {{ toJson .Values.operator.tolerations }}
  containers:
    - name: test
      {{- include "rackline.containerDefaults" . | nindent 6 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 128Mi}
      command:
        - python
        - -c
        - |
          import httpx

          # No token is sent, and a user-provided certificate may name only the public host.
          client = httpx.Client(transport=httpx.HTTPTransport(verify=False, retries=5), timeout=30)

          def assert_status(url, expected_status):
              response = client.get(url)
              assert response.status_code == expected_status, f"{url} returned {response.status_code}: {response.text}"

          assert_status("http://{{ $name }}-operator:8080/readyz", 200)
          {{- if .Values.api.enabled }}
          assert_status("https://{{ $name }}-api:8443/readyz", 200)
          assert_status("https://{{ $name }}-api:8443/api/v1/trainingjobs", 401)
          {{- if .Values.api.tlsSecretName }}
          assert_status("https://{{ $name }}-api:8080/readyz", 200)
          {{- else }}
          assert_status("http://{{ $name }}-api:8080/readyz", 200)
          assert_status("http://{{ $name }}-api:8080/api/v1/trainingjobs", 403)
          {{- end }}
          {{- end }}
