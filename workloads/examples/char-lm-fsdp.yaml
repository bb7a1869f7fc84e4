# The character transformer, sharded with FSDP2 over four workers.
#
#   rackline run workloads/examples/char-lm-fsdp.yaml --nodes workloads/examples/nodes.yaml
#
# Run that from the repository's root. On a cluster, name an image that has torch
# and this directory under its working directory. It does not need Rackline.
apiVersion: rackline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: char-lm-fsdp
spec:
  workers: 4
  sync:
    gradientSize: 5600k # optional: lets `rackline plan` predict the time of a step
  template:
    spec:
      containers:
        - name: train
          image: rackline-examples:0.1.0
          command: [python, workloads/examples/char_lm_fsdp.py]
          resources:
            requests: {cpu: "1", memory: 1Gi}
