# Megatron accepts the flags, but ETP follows TP, and 2 x 8 expert ranks exceed the 8 GPUs.
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 256
  --num-attention-heads: 4
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --disable-bias-linear: true
  --num-experts: 8
  --moe-ffn-hidden-size: 128
  --tensor-model-parallel-size: 2
  --sequence-parallel: true
  --expert-model-parallel-size: 8
