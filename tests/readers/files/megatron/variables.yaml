# A template: the launcher supplies every size, and `false` leaves a flag out.
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 6
  --hidden-size: 640
  --num-attention-heads: 10
  --max-position-embeddings: 512
  --position-embedding-type: rope
  --swiglu: true
  --disable-bias-linear: true
  --bf16: true
  --num-experts: 12
  --moe-ffn-hidden-size: 320
  --moe-router-topk: 3
  --moe-aux-loss-coeff: 2e-3
  --moe-grouped-gemm: ${GROUPED}
  --moe-token-dispatcher-type: ${DISPATCHER}
  --tensor-model-parallel-size: ${TP}
  --pipeline-model-parallel-size: ${PP}
  --expert-model-parallel-size: $EP
  --num-layers-per-virtual-pipeline-stage: ${CHUNK}
  --sequence-parallel: true
  --seq-length: ${LENGTH}
  --micro-batch-size: 1
  --global-batch-size: 24
  --lr: 3e-4
  --train-iters: 7
  --tensorboard-dir: ${NOBODY_SETS_THIS}/board
  --data-cache-path: $NOR_THIS
  --auto-detect-ckpt-format:
