apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.rackline.dev
spec:
  group: rackline.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    listKind: TrainingJobList
    plural: trainingjobs
    singular: trainingjob
    shortNames:
    - tj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.workers
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .spec.workers
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Step-Time
      type: string
      jsonPath: .status.progress.display.stepTime
    - name: Net-Wait
      type: string
      jsonPath: .status.progress.display.networkWait
    - name: Saved
      type: string
      jsonPath: .status.progress.display.saved
    - name: Loss
      type: string
      jsonPath: .status.progress.display.loss
    - name: Strategy
      type: string
      jsonPath: .status.plan.strategy
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A distributed PyTorch job, placed and synchronized to suit the cluster's network.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: The desired state of the job. Only workers and template are required.
            required:
            - workers
            - template
            type: object
            x-kubernetes-validations:
            - message: networkPolicy.openPorts cannot include port or the two after it, which have no authentication
              rule: self.networkPolicy.openPorts.all(item, item < self.port || item >= self.port + 3)
            - message: minWorkers cannot exceed workers
              rule: (!(has(self.minWorkers)) || self.minWorkers <= self.workers)
            - message: 'processesPerWorker can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.processesPerWorker) ? has(oldSelf.processesPerWorker)
                && self.processesPerWorker == oldSelf.processesPerWorker : !has(oldSelf.processesPerWorker))'
            - message: 'template can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.template) ? has(oldSelf.template) && self.template
                == oldSelf.template : !has(oldSelf.template))'
            - message: 'sync can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.sync) ? has(oldSelf.sync) && self.sync == oldSelf.sync
                : !has(oldSelf.sync))'
            - message: 'placement can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.placement) ? has(oldSelf.placement) && self.placement
                == oldSelf.placement : !has(oldSelf.placement))'
            - message: 'port can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.port) ? has(oldSelf.port) && self.port == oldSelf.port
                : !has(oldSelf.port))'
            - message: 'networkPolicy can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.networkPolicy) ? has(oldSelf.networkPolicy) &&
                self.networkPolicy == oldSelf.networkPolicy : !has(oldSelf.networkPolicy))'
            - message: 'independentWorkers can change only while the job is suspended; set suspend: true first'
              rule: 'self.suspend || oldSelf.suspend || (has(self.independentWorkers) ? has(oldSelf.independentWorkers)
                && self.independentWorkers == oldSelf.independentWorkers : !has(oldSelf.independentWorkers))'
            properties:
              workers:
                description: The number of worker pods. They start together. Changing it resizes a running job.
                maximum: 10000
                minimum: 1
                type: integer
              minWorkers:
                description: The job may start or continue with as few workers as this. It then grows when capacity
                  is free, and shrinks instead of stopping for a lost node or a job of higher priority.
                maximum: 10000
                minimum: 1
                type: integer
                nullable: true
              processesPerWorker:
                description: 'Training processes in each pod. Default: the pod''s GPUs, or 1 if it has none.'
                maximum: 256
                minimum: 1
                type: integer
                nullable: true
              independentWorkers:
                description: Set this if the worker pods are meant to train separately, as in a hyperparameter sweep.
                  Otherwise a job whose processes do not form one process group fails with the reason WorldMismatch.
                default: false
                type: boolean
              template:
                description: An ordinary pod template. The first container trains. Its priorityClassName orders
                  the queue.
                required:
                - spec
                type: object
                properties:
                  metadata:
                    description: Labels and annotations of every pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    description: As in `kubectl explain pod.spec`.
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      containers:
                        description: The first one trains.
                        minItems: 1
                        type: array
                        items:
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            name:
                              type: string
              sync:
                description: Gradient synchronization settings. The defaults select the fastest route that preserves
                  the loss.
                type: object
                x-kubernetes-validations:
                - message: 'servers and staleness need parameter servers; set strategy: parameter-server, or remove
                    them'
                  rule: (self.strategy in ['auto', 'parameter-server'] || (!(has(self.servers)) && self.staleness
                    in [0]))
                - message: 'stages need strategy: hierarchical; set that, or remove them'
                  rule: (self.strategy in ['hierarchical'] || (!has(self.stages) || size(self.stages) == 0))
                - message: 'fidelity: exact allows no codec; remove the codec, or set fidelity: high'
                  rule: (!(self.fidelity in ['exact']) || self.codec in ['auto', 'none'])
                - message: 'strategy: none allows no codec; remove the codec, or set strategy: auto'
                  rule: (!(self.strategy in ['none']) || self.codec in ['auto', 'none'])
                - message: 'fidelity: exact allows no offload, since both round the gradients; set fidelity: high'
                  rule: (!(self.fidelity in ['exact']) || self.offload in ['auto', 'none'])
                - message: 'an offload needs strategy auto or hierarchical, with no servers or staleness; set offload:
                    auto'
                  rule: (self.offload in ['auto', 'none'] || (self.strategy in ['auto', 'hierarchical'] && (!(has(self.servers))
                    && self.staleness in [0])))
                default:
                  strategy: auto
                  fidelity: high
                  codec: auto
                  offload: auto
                  staleness: 0
                properties:
                  strategy:
                    description: The route that gradients take. auto starts from a prediction, then follows measured
                      step times. none plans no route, for a job that exchanges no gradients.
                    default: auto
                    enum:
                    - auto
                    - none
                    - allreduce
                    - hierarchical
                    - parameter-server
                    - decentralized
                    type: string
                  fidelity:
                    description: 'exact: the uncompressed mean. high: only codecs shown to keep the validation loss
                      within 1%, and only on links labeled or measured as slow. aggressive: any codec.'
                    default: high
                    enum:
                    - exact
                    - high
                    - aggressive
                    type: string
                  codec:
                    description: The codec of the slow links. An explicit codec is used even if fidelity high would
                      not select it.
                    default: auto
                    enum:
                    - auto
                    - none
                    - bf16
                    - int8
                    - int4
                    - adaptive
                    - ternary
                    - lowrank
                    - topk
                    type: string
                  offload:
                    description: switch sums in aggregator pods; nic compresses in an engine beside each worker.
                      Both need labeled nodes. Without them the job runs on the hosts alone, and its status says
                      why.
                    default: auto
                    enum:
                    - auto
                    - none
                    - switch
                    - nic
                    type: string
                  stages:
                    description: 'For strategy hierarchical: how the domains of a level sum, such as {rack: ring}.
                      Default: from the cost model.'
                    maxProperties: 16
                    type: object
                    additionalProperties:
                      enum:
                      - mesh
                      - ring
                      - server
                      type: string
                  servers:
                    description: 'The number of parameter servers. Default: from the cost model.'
                    maximum: 1024
                    minimum: 1
                    type: integer
                    nullable: true
                  staleness:
                    description: How many steps a worker may run ahead of the slowest. Above 0 it needs parameter
                      servers.
                    default: 0
                    maximum: 16
                    minimum: 0
                    type: integer
                  gradientSize:
                    description: 'The size of the model''s gradients, such as 400Mi: a hint for placement and predicted
                      times. The workers measure the real size when they start.'
                    x-kubernetes-int-or-string: true
                    anyOf:
                    - type: integer
                    - type: string
                    minimum: 0
                    pattern: ^\+?([0-9]{1,24}(\.[0-9]{0,24})?|\.[0-9]{1,24})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    nullable: true
                  serverResources:
                    description: 'Resources of each parameter server and aggregator. Default: up to 1 CPU, memory
                      that follows gradientSize, and the first container''s limits.'
                    type: object
                    properties:
                      requests:
                        description: The resources that the scheduler reserves.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                          minimum: 0
                          pattern: ^\+?([0-9]{1,24}(\.[0-9]{0,24})?|\.[0-9]{1,24})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                      limits:
                        description: The maximum resources that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                          minimum: 0
                          pattern: ^\+?([0-9]{1,24}(\.[0-9]{0,24})?|\.[0-9]{1,24})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    nullable: true
              placement:
                description: Placement constraints. The planner minimizes predicted synchronization time, then the
                  rack count.
                type: object
                x-kubernetes-validations:
                - message: 'queue names a queue of Kueue or Volcano; set delegate: kueue or delegate: volcano'
                  rule: (!(has(self.queue)) || self.delegate in ['kueue', 'volcano'])
                default:
                  delegate: auto
                properties:
                  within:
                    description: 'A hard bound: all pods are in one domain of this level, such as node, rack or
                      zone. The key of the node label that defines a level names it too.'
                    maxLength: 317
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_./]*$
                    type: string
                    nullable: true
                  delegate:
                    description: Leave admission and placement to Kueue, to Volcano, or to the scheduler and an
                      autoscaler. The pods are created unpinned, and the Plan is made from where they were bound.
                      auto delegates a job that has Kueue's queue label, another schedulerName or scheduling gates.
                    default: auto
                    enum:
                    - auto
                    - none
                    - kueue
                    - volcano
                    - scheduler
                    type: string
                  queue:
                    description: The LocalQueue of Kueue, or the Queue of Volcano.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    nullable: true
              port:
                description: The rendezvous port. The job also uses the next two.
                default: 29500
                maximum: 65533
                minimum: 1024
                type: integer
              networkPolicy:
                description: Restricts access to the job's ports to its own pods, as torch.distributed has no authentication.
                type: object
                default:
                  enabled: true
                  openPorts: []
                properties:
                  enabled:
                    description: Whether the job gets a NetworkPolicy. It does not protect pods with hostNetwork.
                    default: true
                    type: boolean
                  openPorts:
                    description: TCP ports that anyone may reach, such as TensorBoard's. The job's own three ports
                      cannot be opened.
                    maxItems: 32
                    type: array
                    default: []
                    items:
                      maximum: 65535
                      minimum: 1
                      type: integer
              suspend:
                description: Stop the pods and release their nodes. Setting it back to false queues the job again.
                default: false
                type: boolean
              maxRestarts:
                description: The maximum number of counted restarts before the job fails.
                default: 3
                maximum: 2147483647
                minimum: 0
                type: integer
              failurePolicy:
                description: How the root cause of a failed attempt is handled. If no rule matches, evictions, preemptions
                  and node losses restart the job without counting, and other failures count toward maxRestarts.
                type: object
                default:
                  rules: []
                properties:
                  rules:
                    description: The rules, in order. The first matching rule applies.
                    maxItems: 20
                    type: array
                    default: []
                    items:
                      description: One rule, as in a Job's podFailurePolicy.
                      required:
                      - action
                      type: object
                      x-kubernetes-validations:
                      - message: a rule needs exactly one of onExitCodes and onPodConditions
                        rule: ((has(self.onExitCodes) && !(has(self.onPodConditions))) || (!(has(self.onExitCodes))
                          && has(self.onPodConditions)))
                      properties:
                        action:
                          description: FailJob ends the job at once. Ignore restarts it without counting. Count
                            restarts it, up to maxRestarts times.
                          enum:
                          - FailJob
                          - Ignore
                          - Count
                          type: string
                        onExitCodes:
                          description: Matches a container that exited with a code other than 0.
                          required:
                          - operator
                          - values
                          type: object
                          properties:
                            containerName:
                              description: Restricts the rule to the first container or an init container. Sidecars
                                never fail a job.
                              maxLength: 63
                              type: string
                            operator:
                              description: Whether the code must be among the values, or not among them.
                              enum:
                              - In
                              - NotIn
                              type: string
                            values:
                              description: Exit codes.
                              maxItems: 255
                              minItems: 1
                              type: array
                              items:
                                maximum: 255
                                minimum: 0
                                type: integer
                        onPodConditions:
                          description: Matches a pod that has any of these conditions.
                          maxItems: 20
                          minItems: 1
                          type: array
                          items:
                            description: Matches a pod that has this condition.
                            required:
                            - type
                            type: object
                            properties:
                              type:
                                description: The condition type, such as DisruptionTarget.
                                maxLength: 316
                                type: string
                              status:
                                description: The status that the condition must have.
                                default: 'True'
                                enum:
                                - 'True'
                                - 'False'
                                - Unknown
                                type: string
              stallTimeoutSeconds:
                description: Restart the job when a rank has done no work for this long. Compiling, evaluating and
                  saving are work. 0 turns the check off.
                default: 600
                maximum: 2147483647
                minimum: 0
                type: integer
              startupDeadlineSeconds:
                description: The time within which all pods of an attempt must start. 0 disables the deadline.
                default: 1800
                maximum: 2147483647
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                description: Fail the job this long after it started. Suspending it resets the clock.
                maximum: 2147483647
                minimum: 1
                type: integer
                nullable: true
              ttlSecondsAfterFinished:
                description: 'Delete the job this long after it succeeded or failed. Default: keep it.'
                maximum: 2147483647
                minimum: 0
                type: integer
                nullable: true
              cleanPodPolicy:
                description: Which pods are deleted when the job ends. Running retains terminated pods and their
                  logs.
                default: Running
                enum:
                - Running
                - All
                type: string
          status:
            description: The observed state of the job.
            type: object
            properties:
              phase:
                description: The job's lifecycle state.
                enum:
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
              reason:
                description: The CamelCase reason for the phase.
                type: string
              message:
                description: A human-readable explanation of the phase.
                type: string
              restarts:
                description: The number of restarts that count toward maxRestarts.
                type: integer
              attempt:
                description: The index of the current attempt, from 0. It increases whenever all pods are replaced.
                type: integer
              inPlaceRestarts:
                description: The number of restarts and resizes that kept the attempt. The generation is this plus
                  attempt.
                type: integer
              canRestartInPlace:
                description: Whether the operator has reached the launchers of this attempt, and they accept restarts
                  in place.
                type: boolean
              planGeneration:
                description: The generation of the current Plan.
                type: integer
              workers:
                description: The number of workers that the job has now, which can be fewer than spec.workers.
                type: integer
              requestedWorkers:
                description: The value of spec.workers when the current size was selected.
                type: integer
              baseWorkers:
                description: The value of spec.workers before any resize. BalancedSampler keeps the global batch
                  of this size.
                type: integer
              pods:
                description: The number of pods in the current attempt, or 0 until all of them have been created.
                type: integer
              conditions:
                description: The Running, Suspended, Succeeded and Failed conditions.
                type: array
                items:
                  description: A standard Kubernetes condition, for `kubectl wait`.
                  required:
                  - type
                  - status
                  type: object
                  properties:
                    type:
                      description: Running, Suspended, Succeeded or Failed.
                      type: string
                    status:
                      description: Whether the condition is true.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The CamelCase reason for the last transition.
                      type: string
                    message:
                      description: A human-readable description of the last transition.
                      type: string
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
              plan:
                description: The Plan of the latest attempt, with the route that the ranks selected.
                required:
                - strategy
                - offload
                type: object
                properties:
                  strategy:
                    description: The gradient synchronization strategy.
                    type: string
                  offload:
                    description: none, switch or nic.
                    type: string
                  levels:
                    description: The topology levels, narrowest first.
                    type: array
                    items:
                      description: One network topology level that the job spans.
                      required:
                      - name
                      - codec
                      - domains
                      type: object
                      properties:
                        name:
                          description: The level's name, such as node, rack or zone.
                          type: string
                        codec:
                          description: The codec used on the links out of this level's domains.
                          type: string
                        domains:
                          description: The number of this level's domains that contain workers.
                          type: integer
                  reasons:
                    description: The planner's explanation of its choices.
                    type: array
                    items:
                      type: string
              progress:
                description: The workers' latest progress report. It can be a few seconds old.
                type: object
                properties:
                  step:
                    description: The step that the script reported, or else the number of gradient exchanges.
                    type: integer
                  stepSeconds:
                    description: The duration of one step, in seconds.
                    type: number
                  networkWait:
                    description: The fraction of a step, from 0 to 1, that even the slowest rank waits for gradients.
                    type: number
                  loss:
                    description: The last loss that the script reported, or that Rackline observed.
                    type: number
                  rawBytes:
                    description: The bytes that the workers sent out of their nodes in this attempt, before compression.
                    type: integer
                  sentBytes:
                    description: The same traffic after compression.
                    type: integer
                  traffic:
                    description: rawBytes and sentBytes for each topology level.
                    type: array
                    items:
                      description: The bytes that the workers sent over one level's links in this attempt.
                      required:
                      - level
                      - rawBytes
                      - sentBytes
                      type: object
                      properties:
                        level:
                          description: The level's name, such as node, rack or zone.
                          type: string
                        rawBytes:
                          description: The byte count before compression.
                          type: integer
                        sentBytes:
                          description: The byte count after compression.
                          type: integer
                  attached:
                    description: Whether Rackline synchronizes the gradients. Absent until the first forward pass.
                    type: boolean
                  reason:
                    description: The route that the ranks selected, or why the runtime is not attached.
                    type: string
                  bandwidths:
                    description: The bandwidths that the ranks measured, for each level that the job spans.
                    type: array
                    items:
                      description: The bandwidth that the ranks measured on one level's slowest link.
                      required:
                      - level
                      - bitsPerSecond
                      type: object
                      properties:
                        level:
                          description: The level's name, such as node, rack or zone.
                          type: string
                        bitsPerSecond:
                          description: The bandwidth in each direction.
                          type: integer
                  bitsPerValue:
                    description: The size of a gradient value on the most compressed level.
                    type: number
                  relativeError:
                    description: The norm of the compression error in one step, relative to the norm of the gradients.
                    type: number
                  speedup:
                    description: The step time with DDP's own all-reduce, divided by stepSeconds.
                    type: number
                  speedupMeasured:
                    description: Whether DDP's own all-reduce was timed in this job. Otherwise its time is predicted.
                    type: boolean
                  diagnosis:
                    description: The likely cause of the job's step time.
                    required:
                    - bottleneck
                    - message
                    type: object
                    properties:
                      bottleneck:
                        description: Stall, DataLoading, SlowRank, Network or Compute.
                        type: string
                      message:
                        description: The evidence, and what to check.
                        type: string
                      rank:
                        description: The rank that delays the other ranks, if there is one.
                        type: integer
                      ranks:
                        description: 'At most 32 ranks: the slowest, and the fastest for comparison.'
                        type: array
                        items:
                          description: The breakdown of one rank's step time, as medians of its recent steps, in
                            seconds.
                          required:
                          - rank
                          - computeSeconds
                          - stragglerSeconds
                          - networkSeconds
                          type: object
                          properties:
                            rank:
                              description: The process's global rank.
                              type: integer
                            node:
                              description: The node on which the rank runs.
                              type: string
                            dataSeconds:
                              description: The time from one step to the next forward pass, mostly data loading.
                                Absent if not measured.
                              type: number
                            computeSeconds:
                              description: The time in the forward pass, the backward pass and the optimizer.
                              type: number
                            stragglerSeconds:
                              description: The time spent waiting for slower ranks.
                              type: number
                            networkSeconds:
                              description: The time spent waiting for gradients after all ranks have computed theirs.
                              type: number
                      stack:
                        description: The Python stack of a stalled rank, innermost call last.
                        type: array
                        items:
                          type: string
                  stateMessage:
                    description: Why the training state is not kept in memory.
                    type: string
                  display:
                    description: Progress values formatted for `kubectl get`.
                    type: object
                    properties:
                      stepTime:
                        description: The step duration, such as 120ms.
                        type: string
                      networkWait:
                        description: The network wait as a percentage, such as 12%.
                        type: string
                      saved:
                        description: The bytes saved by compression, such as 3.2GB.
                        type: string
                      loss:
                        description: The loss, to four significant digits.
                        type: string
              lastFailure:
                description: The root cause of the most recent failure.
                required:
                - cause
                - message
                type: object
                properties:
                  cause:
                    description: A CamelCase cause, such as Error, OOMKilled, Stalled, Evicted or NodeLost.
                    type: string
                  message:
                    description: A human-readable description of the failure.
                    type: string
                  attempt:
                    description: The attempt that failed.
                    type: integer
                  generation:
                    description: The rendezvous generation that failed.
                    type: integer
                  counted:
                    description: Whether the failure counts toward maxRestarts.
                    type: boolean
                  time:
                    description: When the failure was detected.
                    format: date-time
                    type: string
                  pod:
                    description: The pod that failed first. If it does not restart in place, it is stopped and retained,
                      with its log, until a later failure replaces it or the job is deleted.
                    type: string
                  container:
                    description: The container of that pod whose log shows the failure.
                    type: string
                  node:
                    description: The node of that pod.
                    type: string
                  exitCode:
                    description: The exit code of that container.
                    type: integer
                  log:
                    description: The log tail, present only in failures that release 0.1.0 recorded. Use `kubectl
                      logs` on the pod.
                    type: string
              recovery:
                description: The cost of restarts and resizes since the job's first step. Suspended time is excluded.
                required:
                - latestStep
                type: object
                properties:
                  count:
                    description: The number of times that training has continued after a restart or resize.
                    type: integer
                  lostSteps:
                    description: The number of steps that had to be repeated.
                    type: integer
                  lostStepSeconds:
                    description: The time that those steps took.
                    type: number
                  seconds:
                    description: The time spent recovering.
                    type: number
                  elapsedSeconds:
                    description: The time from the first step to the latest.
                    type: number
                  goodput:
                    description: The fraction of elapsedSeconds, from 0 to 1, that is in neither seconds nor lostStepSeconds.
                    type: number
                  last:
                    description: One restart or resize, from the last step before it to the first step after it.
                    required:
                    - cause
                    - time
                    - step
                    - lostSteps
                    - seconds
                    - workers
                    - previousWorkers
                    type: object
                    properties:
                      cause:
                        description: The failure cause, or a reason such as Resized or Suspended.
                        type: string
                      time:
                        description: When training continued.
                        format: date-time
                        type: string
                      step:
                        description: The step from which training continued.
                        type: integer
                      lostSteps:
                        description: The number of steps that had to be repeated.
                        type: integer
                      seconds:
                        description: The time without a step. It is 0 for a suspension.
                        type: number
                      workers:
                        description: The number of workers afterward.
                        type: integer
                      previousWorkers:
                        description: The number of workers before.
                        type: integer
                  latestStep:
                    description: The latest step that the first worker has reported.
                    required:
                    - generation
                    - step
                    - time
                    - stepSeconds
                    - workers
                    type: object
                    properties:
                      generation:
                        description: The rendezvous generation that took the step.
                        type: integer
                      step:
                        description: The step number.
                        type: integer
                      time:
                        description: When the step ran, on the worker's clock.
                        format: date-time
                        type: string
                      stepSeconds:
                        description: The duration of a step at that time.
                        type: number
                      workers:
                        description: The number of workers at that step.
                        type: integer
                  furthestStep:
                    description: The highest step of earlier generations. Passing it resets the restart backoff.
                    type: integer
                  pendingCause:
                    description: Why training is interrupted, until its next step.
                    type: string
              queuedTime:
                description: When the job last entered the queue.
                format: date-time
                type: string
              startTime:
                description: When the job first started after creation or resumption. activeDeadlineSeconds counts
                  from here.
                format: date-time
                type: string
              attemptStartTime:
                description: When the current generation was assigned nodes. startupDeadlineSeconds counts from
                  here.
                format: date-time
                type: string
              retryTime:
                description: The earliest start time of the next generation.
                format: date-time
                type: string
              completionTime:
                description: When the job succeeded or failed. ttlSecondsAfterFinished counts from here.
                format: date-time
                type: string
              finishedWorkers:
                description: The indexes of the workers that have exited with code 0 while others still run.
                type: array
                items:
                  type: integer
              setbacks:
                description: The number of consecutive restarts without progress. Each one doubles the restart backoff.
                type: integer
              unschedulable:
                description: The number of consecutive attempts whose pods the scheduler did not bind.
                type: integer
              suspectNodes:
                description: A failure score for each node on which this job failed. Nodes that score 2 or more
                  are used only if the job fits nowhere else.
                type: object
                additionalProperties:
                  type: integer
              refusals:
                description: The number of attempts whose pods the API server rejected since the job last ran.
                type: integer
              quotaRejection:
                description: A ResourceQuota's rejection of the job's pods. It is cleared when the pods have been
                  created.
                required:
                - time
                type: object
                properties:
                  time:
                    description: When the quota first rejected the attempt.
                    format: date-time
                    type: string
                  quota:
                    description: The name of the ResourceQuota, if it rejected a worker pod.
                    type: string
                  requests:
                    description: One worker pod's requests for the exhausted resources.
                    type: object
                    additionalProperties:
                      type: string
              kueue:
                description: The job's state in Kueue, which admits and places its pods. Suspending the job clears
                  it.
                type: object
                properties:
                  workload:
                    description: The name of the Workload and of the pod group. Attempts share it where Kueue allows.
                    type: string
                  topologyLabel:
                    description: The node label that placement.within names, which is passed as the required topology.
                    type: string
                  deactivated:
                    description: Whether the Workload was deactivated or deleted. The job then does not create another.
                    type: boolean
              hostsOnly:
                description: Whether later attempts omit offloads and automatically added servers, because one of
                  them failed.
                type: boolean
              gangDigest:
                description: A digest of the spec fields from which the latest pods were built.
                type: string
              observedGeneration:
                description: The metadata.generation that this status describes.
                type: integer
