# GLM-5.2 in FP8 on five nodes of 8 H200s: one prefill worker, and two decode workers of two nodes.
model:
  path: /models/GLM-5.2-FP8
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

gpu: {enabled: true}
rdma: {resource: rdma/ib}

# Both roles need these to match, or they will not pair.
settings:
  served-model-name: glm-5.2
  context-length: 262144  # the model allows four times that, but a prefill rank has no room for it
  page-size: 64
  kv-cache-dtype: fp8_e4m3
  speculative-algorithm: EAGLE  # the checkpoint's MTP layer
  mem-fraction-static: 0.88
  drain-timeout: 600  # reasoning takes minutes
  cpu-threads: null

# Context parallelism: the ranks split each prompt's tokens.
prefill:
  replicas: 1
  ranks: 8
  settings:
    attn-cp-size: 8
    chunked-prefill-size: 16384
  resources: &resources
    requests: {cpu: 32, memory: 256Gi}
    limits: {memory: 1Ti}
  sharedMemory: 32Gi
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # meanwhile, decode workers prefill
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists}

# Data-parallel attention, with the experts spread over all 16 ranks.
decode:
  replicas: 2
  ranks: 16
  nodes: 2
  settings:
    dp-size: 16
    enable-dp-attention: true
    chunked-prefill-size: 32768  # divided among the replicas, so 2,048 each
    max-running-requests: 512
  resources: *resources
  sharedMemory: 32Gi
  tolerations: *tolerations
