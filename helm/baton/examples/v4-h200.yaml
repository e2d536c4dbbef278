# DeepSeek-V4-Flash on three nodes of 8 H200s: one prefill worker, and two decode workers.
model:
  path: /models/DeepSeek-V4-Flash
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

gpu: {enabled: true}
rdma: {resource: rdma/ib}

# Both roles need these to match, or they will not pair.
settings:
  served-model-name: deepseek-v4-flash
  kv-cache-dtype: fp8_e4m3
  speculative-algorithm: EAGLE  # a preview checkpoint's MTP layer; for one with DSpark, use NGRAM
  mem-fraction-static: 0.8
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

# Data-parallel attention, with the experts spread over all 8 ranks.
decode:
  replicas: 2
  ranks: 8
  settings:
    dp-size: 8
    enable-dp-attention: true
    chunked-prefill-size: 16384  # divided among the replicas, so 2,048 each
    max-running-requests: 512
  resources: *resources
  sharedMemory: 32Gi
  tolerations: *tolerations
