# A merged block, a repeated key, lists as text, and a second launch that reuses the first.
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
COMMON: &common
  --num-layers: 4
  --hidden-size: 384
  --num-attention-heads: 12
  --max-position-embeddings: 256
  --seq-length: 256
  --micro-batch-size: 2
  --global-batch-size: 16
  --disable-bias-linear: true
  --fp16: true
MODEL_ARGS:
  <<: *common
  --num-layers: 8
  --num-experts: 4
  --moe-ffn-hidden-size: 96
  --moe-router-topk: 1
  --moe-router-topk: 2
  --moe-router-load-balancing-type: "[aux_loss seq_aux_loss]"
  --moe-aux-loss-coeff: "[1e-2 3.0e-3]"
  --recompute-granularity: selective
  --recompute-modules: "[layernorm moe]"
  --group-query-attention: true
  --num-query-groups: 4
  --tensor-model-parallel-size: 2
  --sequence-parallel: true
  --expert-model-parallel-size: 2
  --norm-epsilon: 1e-6
  --apply-layernorm-1p: true
  --no-bias-gelu-fusion: true
MODEL_ARGS_2:
  <<: *common
  --train-iters: 3
TEST_TYPE: regular
