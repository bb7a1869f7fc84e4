{{- range $component := include "rackline.components" . | splitList " " }}
{{- $values := get $.Values $component }}
{{- $name := printf "%s-%s" (include "rackline.fullname" $) $component }}
{{- $selector := set (include "rackline.selectorLabels" $ | fromYaml) "app.kubernetes.io/component" $component }}
{{- $labels := merge (include "rackline.labels" $ | fromYaml) $selector }}
{{- $port := eq $component "api" | ternary "http" "metrics" }}
{{- $scheme := empty $values.tlsSecretName | ternary "HTTP" "HTTPS" }}
{{- /* With api.tlsSecretName, port 8080 itself is HTTPS. Otherwise HTTPS has a container port of its own. */}}
{{- $hasTlsPort := and (eq $component "api") (empty $values.tlsSecretName) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
      annotations:
        checksum/topology: {{ toYaml $.Values.topology | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "rackline.podDefaults" $ | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: {{ $component }}
          {{- include "rackline.containerDefaults" $ | nindent 10 }}
          args:
            {{- include (printf "rackline.%s.args" $component) $ | nindent 12 }}
            - --host=
            - --port=8080
            {{- with $.Values.jobNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- if $.Values.topology }}
            - --topology=/etc/rackline/topology/topology.yaml
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- /* Without it, Kopf needs a passwd entry for the user ID. */}}
            - {name: POD_ID, value: $(POD_NAME)}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: {{ $port }}, containerPort: 8080}
            {{- if $hasTlsPort }}
            - {name: https, containerPort: 8443}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: {{ $port }}, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $port }}, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $port }}, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $.Values.topology }}
            - {name: topology, mountPath: /etc/rackline/topology, readOnly: true}
            {{- end }}
            {{- if $values.tlsSecretName }}
            - {name: tls, mountPath: /etc/rackline/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
        {{- if $.Values.topology }}
        - {name: topology, configMap: {name: {{ include "rackline.fullname" $ }}-topology}}
        {{- end }}
        {{- with $values.tlsSecretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
          matchLabelKeys: [pod-template-hash]
      {{- range $field, $value := pick $values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
  {{- with $values.serviceAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: {{ $port }}, port: 8080, targetPort: {{ $port }}, appProtocol: {{ lower $scheme }}}
    {{- if eq $component "api" }}
    - {name: https, port: 8443, targetPort: {{ ternary "https" $port $hasTlsPort }}, appProtocol: https}
    {{- end }}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
{{- end }}
