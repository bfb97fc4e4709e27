# Written for another release: 0.20.1 lacks this value of a flag that is no part of the model.
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 256
  --num-attention-heads: 4
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --async-strategy: mcore
