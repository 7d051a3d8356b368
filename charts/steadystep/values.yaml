operator:
  # Required: the Dockerfile's `operator` target, where your nodes can pull it.
  image: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

trainer:
  # Required: the Dockerfile's `trainer` target. A job with no template runs it.
  image: ""
  imagePullPolicy: IfNotPresent

# The namespaces whose jobs the operator runs. Empty means all.
namespaces: []

# The extended resource that `gpusPerReplica` asks for.
gpuResource: nvidia.com/gpu

# Lets those with the built-in admin, edit or view role use TrainingJobs.
aggregateRoles: true

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 15s
  labels: {}
