# The inner quotes reach Megatron, which refuses them.
MODEL_ARGS:
  --num-layers: 5
  --hidden-size: 256
  --num-attention-heads: 4
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --disable-bias-linear: true
  --num-experts: 4
  --moe-ffn-hidden-size: 128
  --moe-layer-freq: "'([0]+[1]*4)'"
