"""Small jobs for the tests of the command line."""

GOOD = "num_layers: 8\nhidden_size: 1024\nnum_attention_heads: 16\n"
TP_3 = GOOD + "tensor_model_parallel_size: 3  # per node\n"
TP_4 = TP_3.replace(": 3", ": 4")
LAUNCH = (
    "torchrun pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 16 \\\n"
    "    --seq-length 512 --max-position-embeddings 512 --micro-batch-size 1"
)
