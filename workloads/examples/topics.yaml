# A topic model of Reuters articles: a serial Gibbs sampler, on four workers.
#
#   rackline run workloads/examples/topics.yaml
#
# Run that from the repository's root. On a cluster, name an image that has numpy, scipy, numba, torch,
# lda and this directory under its working directory. It does not need Rackline.
apiVersion: rackline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: topics
spec:
  workers: 4
  sync: {strategy: none}  # Loops move their own arrays, so they need no gradient route, servers or offloads.
  template:
    spec:
      containers:
        - name: train
          image: rackline-examples:0.1.0
          command: [python, workloads/examples/topics.py]
          resources:
            requests: {cpu: "1", memory: 1Gi}
