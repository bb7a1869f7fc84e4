{{- /* A template, since Helm never updates what is under crds/. Deleting it would delete every job. */ -}}
{{- if .Values.crd.install }}
{{- $metadata := dict "labels" (include "rackline.labels" . | fromYaml) "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- $crd := merge (.Files.Get "files/crd.yaml" | fromYaml) (dict "metadata" $metadata) }}
{{- if semverCompare ">=1.33.0-0" .Capabilities.KubeVersion.Version }}
{{- /* The policy replaces the CRD's transition rules, which report a null-valued key as a change. */}}
{{- $spec := (first $crd.spec.versions).schema.openAPIV3Schema.properties.spec }}
{{- $rules := list }}
{{- range get $spec "x-kubernetes-validations" }}
{{- if not (contains "oldSelf" .rule) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- $_ := set $spec "x-kubernetes-validations" $rules }}
{{ .Files.Get "files/update-policy.yaml" }}
---
{{- end }}
{{ toYaml $crd }}
{{- end }}
