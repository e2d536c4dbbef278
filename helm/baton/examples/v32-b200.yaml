# DeepSeek-V3.2 on three nodes of 8 B200s: one prefill worker and two decode workers.
model:
  path: /models/DeepSeek-V3.2
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

gpu: {enabled: true}
rdma: {resource: rdma/ib}

# Both roles need these to match, or they will not pair.
settings:
  served-model-name: deepseek-v3.2
  page-size: 64
  kv-cache-dtype: fp8_e4m3
  speculative-algorithm: EAGLE  # the checkpoint's MTP layer
  mem-fraction-static: 0.8
  drain-timeout: 600  # reasoning takes minutes
  cpu-threads: null
  # kv-transfer: host  # if NCCL cannot connect the two roles
  # collectives: exact  # gathers in place of all-reduces
  # To balance the experts, count their tokens, and then start from the saved counts:
  # expert-distribution-recorder-mode: stat
  # init-expert-location: /models/expert-counts.json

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
    # cuda-graph-max-bs: 16  # for each replica; by default every batch runs as a graph
  resources: *resources
  sharedMemory: 32Gi
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare node
  tolerations: *tolerations
