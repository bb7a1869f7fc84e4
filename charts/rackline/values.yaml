image:
  # Required. No image is published: docs/install.md shows how to build and push one.
  # Training pods run it too, as an init container.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # sha256:... Overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must also exist in each namespace that runs jobs.
  pullSecrets: []

# Manage only the jobs of this namespace, with no permissions in any other. Default: all namespaces.
jobNamespace: ""

# The node labels that describe the network, as in docs/node-labels.md. Default: detect them.
topology: {}

crd:
  # Upgrades update the CRD, and uninstalling keeps it. Only one release in a cluster may own it.
  install: true

rbac:
  # Let holders of the built-in view, edit and admin roles use TrainingJobs.
  aggregateToDefaultRoles: true

operator:
  # One replica is the leader, and the others are standbys.
  replicas: 2
  # How long a node may be unreachable before the jobs on it restart elsewhere.
  nodeLossSeconds: 30
  # How often workers are polled for progress.
  progressSeconds: 5
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

api:
  enabled: true
  replicas: 2
  # A kubernetes.io/tls Secret with your own certificate. Default: the API generates one (docs/install.md#tls).
  tlsSecretName: ""
  # For ingress controllers that read their backend TLS settings from the Service.
  serviceAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Applies to all the chart's pods. Where the platform assigns user IDs, as OpenShift does, set those here to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

ingress:
  enabled: false
  className: ""
  host: ""
  # Callers send bearer tokens, so the Ingress always uses TLS. Default: the controller's own certificate.
  tlsSecretName: ""
  annotations: {}

monitoring:
  # This and the rules need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  grafanaDashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
