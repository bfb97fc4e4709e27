# Written for another release: 0.20.1 refuses the fused router's loss in deterministic mode.
ENV_VARS:
  NCCL_ALGO: Ring
  NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0
  CUBLAS_WORKSPACE_CONFIG: :4096:8
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 256
  --num-attention-heads: 4
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --disable-bias-linear: true
  --num-experts: 4
  --moe-ffn-hidden-size: 128
  --moe-router-fusion: true
  --deterministic-mode: true
