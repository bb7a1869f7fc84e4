# The chart replaces the namespace in these rules with the release's.
groups:
  - name: rackline
    rules:
      - alert: RacklineNoLeader
        expr: absent(rackline_operator_leader{namespace="rackline-system"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Rackline operator is leading.
          description: Jobs are not started, restarted or finished. Check the operator's pods and its Lease.
      - alert: RacklineApiDown
        expr: max by (namespace) (up{job="rackline-api", namespace="rackline-system"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of Rackline's API answers.
          description: The dashboard and the REST API are down. Jobs are not affected.
      - alert: RacklineApiErrors
        expr: |
          sum by (namespace) (rate(rackline_api_requests_total{namespace="rackline-system", code=~"5.."}[5m]))
            / sum by (namespace) (rate(rackline_api_requests_total{namespace="rackline-system"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rackline's API is failing requests.
          description: "{{ $value | humanizePercentage }} of them end in a server error. Check its log."
      - alert: RacklineReconcileErrors
        expr: sum by (namespace) (rate(rackline_reconcile_errors_total{namespace="rackline-system"}[10m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rackline's operator keeps failing to reconcile.
          description: Some jobs are not being acted on. The operator's log names them.
      - alert: RacklineReconcileSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, le)
            (rate(rackline_reconcile_duration_seconds_bucket{namespace="rackline-system"}[10m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rackline's operator is slow.
          description: Reconciles take up to {{ $value | humanizeDuration }}. Check its CPU and the API server.
      - alert: RacklineFrequentRestarts
        expr: sum by (namespace, cause) (increase(rackline_job_restarts_total{namespace="rackline-system"}[30m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: TrainingJobs are restarting often.
          description: "{{ $value | humanize }} restarts in 30 minutes had the cause {{ $labels.cause }}."
      - alert: RacklineQueueStuck
        expr: |
          sum by (namespace) (rackline_jobs{namespace="rackline-system", phase="Queued"}) > 0
            unless sum by (namespace) (rackline_jobs{namespace="rackline-system", phase=~"Starting|Running"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: TrainingJobs are queued and none is running.
          description: "`rackline list -A -o wide` gives each job's reason."
      - alert: RacklineNetworkBound
        expr: |
          histogram_quantile(0.5, sum by (namespace, le)
            (rate(rackline_network_wait_ratio_bucket{namespace="rackline-system"}[30m]))) > 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Most TrainingJobs spend most of a step waiting for the network.
          description: "`rackline diagnose NAME` shows a job's measured bandwidths and its route."
