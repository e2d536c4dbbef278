# These defaults serve a small model on CPUs. examples/ has DeepSeek-V3.2 on GPUs.

images:
  registry: ""  # where you pushed the images that deploy/ builds, such as registry.example.com/ml
  tag: ""  # default: the chart's appVersion
  gateway: baton-gateway
  cpu: baton-cpu
  cuda: baton-cuda
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

model:
  # A hub name, which is downloaded into the volume, or a folder under /models.
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. Every gateway and
  # worker mounts it at /models. Without one, each pod downloads its own copy.
  volume: {}
  loadSeconds: 3600  # for a worker to download and load; 640 GB takes this long at 180 MB/s

kvCache:
  # Any volume source. Every worker mounts it at /kv-cache, and keeps its disk tier there. Workers
  # share pages if it is a ReadWriteMany claim, or a hostPath on their node. The setting
  # hicache-storage-size is its limit.
  volume: {}

# Flags of `baton serve`, without the dashes. A role's own `settings` override these.
settings:
  cpu-threads: 2  # for each rank, which would otherwise count every core of its node
  drain-timeout: 120  # grace periods follow from it
  log-format: json

gpu:
  enabled: false  # one for each rank
  resource: nvidia.com/gpu
rdma:
  resource: ""  # what your device plugin offers, such as rdma/ib
  count: 1  # for each pod

auth:
  # What clients send; separate several with spaces. Default: one is generated, and then kept.
  apiKey: ""
  # Replaces the chart's Secret. Its keys: api-key, probe-key (for Prometheus and `helm test`),
  # mesh-secret, nats-password or nats-url, redis-password or redis-url, and optionally admin-key.
  existingSecret: ""
  # A Secret whose keys.yaml names more keys, with weights and limits. Edits need no restart.
  keysSecret: ""
  # Turns on TLS for gRPC. Its keys: tls.crt (for the name "baton"), tls.key and ca.crt.
  tlsSecret: ""

gateway:
  replicas: 2
  settings: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metric: baton_requests_in_flight
    target: 500  # for each replica
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}  # default: replicas prefer different nodes
  priorityClassName: ""

prefill:
  replicas: 1  # workers; with 0, decode workers compute their own prompts
  ranks: 1  # of each worker: its --tp-size
  nodes: 1  # pods that each worker's ranks are spread over
  settings: {}
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  sharedMemory: 256Mi  # /dev/shm, which counts towards the memory limit
  # A surge needs room for one more worker. Workers that span nodes are replaced one at a time.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metric: baton_worker_waiting
    target: 4
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

decode:
  replicas: 1
  ranks: 1
  nodes: 1
  settings: {}
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  sharedMemory: 256Mi
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metric: baton_worker_running
    target: 16
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For every gateway and worker.
env: []  # such as HF_TOKEN from a Secret
extraVolumes: []  # for files that settings name, such as chat-template and init-expert-location
extraVolumeMounts: []
serviceAccountName: ""  # no pod calls the Kubernetes API, so no token is mounted

# For every pod.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

nats:
  enabled: true
  url: ""  # of your own servers, with commas between, when not enabled; it is kept in the Secret
  image: nats:2.10-alpine
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

redis:
  enabled: true  # in memory only: a restart forgets sessions and stored responses
  url: ""  # of your own primary, or redis+sentinel://HOST,HOST/NAME
  image: redis:7.2-alpine
  maxMemory: 512mb  # beyond it, the least recently used records make room
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 8000
  grpcPort: 9000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # streams need a proxy that does not buffer, and a long read timeout

networkPolicy:
  enabled: true  # workers, NATS and Redis admit only this release's gateways and workers
  gatewayFrom: []  # peers that may reach the gateway; default: any

monitoring:
  serviceMonitor: false  # needs the Prometheus Operator
  interval: 15s
  labels: {}  # by which your Prometheus selects ServiceMonitors
  dashboard: false  # a ConfigMap for Grafana's sidecar
