# The pattern gives the numbers of layers. --num-query-groups is ignored without its switch.
MODEL_ARGS:
  --hybrid-layer-pattern: MEM*EM/*E/*E
  --position-embedding-type: none
  --hidden-size: 512
  --num-attention-heads: 8
  --num-query-groups: 2
  --max-position-embeddings: 128
  --seq-length: 128
  --micro-batch-size: 1
  --squared-relu: true
  --disable-bias-linear: true
  --num-experts: 8
  --moe-ffn-hidden-size: 192
  --expert-model-parallel-size: 8
  --bf16: true
