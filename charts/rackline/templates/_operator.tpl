{{- define "rackline.operator.args" -}}
- operator
- --lease={{ include "rackline.fullname" . }}-operator
- --image={{ include "rackline.image" . }}
- --image-pull-policy={{ .Values.image.pullPolicy }}
{{- with .Values.image.pullSecrets }}
- --image-pull-secrets={{ join "," . }}
{{- end }}
- --node-loss-seconds={{ .Values.operator.nodeLossSeconds }}
- --progress-seconds={{ .Values.operator.progressSeconds }}
{{- end -}}

{{- define "rackline.operator.rules" -}}
{{- /* Rights where jobs run. It can read no Secret, and can neither exec into pods nor edit a job's spec. */ -}}
jobs:
  - {apiGroups: [rackline.dev], resources: [trainingjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [rackline.dev], resources: [trainingjobs/status], verbs: [update]}
  - {apiGroups: [rackline.dev], resources: [trainingjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, create, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [resourcequotas, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, patch, delete]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, create, patch, delete]}
cluster:
  - {apiGroups: [""], resources: [nodes, namespaces, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
lease:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "rackline.fullname" . }}-operator]
    verbs: [get, update]
{{- end -}}
