operator:
  # Required: the Dockerfile's `operator` target, where your nodes can pull it.
  image: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  # One acts, by holding a Lease. A second takes over sooner if the first one's node dies.
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  # Or json, for one object to a line.
  logFormat: text

trainer:
  # Required: the Dockerfile's `trainer` target. A job with no template runs it.
  image: ""
  imagePullPolicy: IfNotPresent

# The namespaces whose jobs the operator runs. Empty means all.
namespaces: []

# The extended resource that `gpusPerReplica` asks for.
gpuResource: nvidia.com/gpu

# Where GPUs are offered by Dynamic Resource Allocation: the DeviceClass that `gpusPerReplica` asks for instead.
deviceClassName: ""

# For test clusters, whose GPUs are only a count: a pod that was given GPUs and finds none uses the CPU.
allowCpuFallback: false

# Node labels that say what is near what, widest first, four at most. The host always follows.
topologyKeys: [topology.kubernetes.io/zone]

networkPolicy:
  # Closes each job's pods to all but each other and the operator.
  enabled: false

# Lets those with the built-in admin, edit or view role use TrainingJobs.
aggregateRoles: true

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  # The alerts of files/alerts.yaml. Needs the Prometheus Operator.
  enabled: false
  labels: {}

grafanaDashboard:
  # files/dashboard.json, in a ConfigMap for Grafana's sidecar.
  enabled: false
  # Where the sidecar looks. Empty means the release's namespace.
  namespace: ""
  labels: {grafana_dashboard: "1"}
