# Incomplete: its launcher appends the sizes of the first and the last stage.
MODEL_ARGS:
  --num-layers: 11
  --hidden-size: 256
  --num-attention-heads: 4
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --global-batch-size: 16
  --pipeline-model-parallel-size: 4
  --bf16: true
