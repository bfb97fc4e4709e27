# The models that moeconf knows by name. docs/models.md says what each key means.

sources:
  # Copies of published config.json files
  aiconfigurator: ai-dynamo/aiconfigurator@095f58a51, model_configs/
  explained: BrendanJamesLynskey/llm-architectures-explained@203a8742e, data/hf/, with the hub's counts
  frontier: NetX-lab/Frontier@a4b22df82, data/config/models/
  inference-sim: inference-sim/inference-sim@f90a1e3a6, model_configs/
  infersim: alibaba/InferSim@f2293dab6, hf_configs/
  mlxcel: lablup/mlxcel@08e090369, src/models/dots1_tests.rs
  msmodeling: Ascend/msmodeling@84fec853d, tests/assets/model_config/
  ome: sgl-project/ome@17b77edad, pkg/hfutil/modelconfig/testdata/
  tensorrt-llm: NVIDIA/TensorRT-LLM@05a41d65c, tests/unittest/_torch/modeling/
  tt-metal: tenstorrent/tt-metal@78bbcd68e, models/tt_transformers/model_params/
  veomni: ByteDance-Seed/VeOmni@d9774494f, configs/model_configs/
  # Sizes in other projects' own form
  automodel: NVIDIA-NeMo/Automodel@36044ad3d, its models and guides
  bridge: NVIDIA-NeMo/Megatron-Bridge@067f987df, its recipes, tests and verification cards
  litgpt: Lightning-AI/litgpt@26857050f, litgpt/config.py
  maxtext: AI-Hypercomputer/maxtext@e591f30cb, configs/models/
  miles: radixark/miles@31f1ca961, scripts/models/
  mindspeed: Ascend/MindSpeed-MM@57069cd55, examples/
  primus: AMD-AGI/Primus@fd1eeabba, primus/configs/models/megatron/
  slime: THUDM/slime@624b824a8, scripts/models/
  torchtitan: pytorch/torchtitan@b5bcd76c6, torchtitan/models/qwen3_5/
  transformers: huggingface/transformers 5.17.0, the defaults of the model's config class
  tyr: cpehle/tyr@b1f4c54aa, Tyr/Model/Qwen25Omni/Config.lean
  xtuner: InternLM/xtuner@b934f4620, xtuner/v1/model/
  # Parameter counts
  keras-hub: keras-team/keras-hub@71453d08f, the presets
  llmfit: AlexsJones/llmfit@5bdc9df and earlier, data/hf_models.json, which has the hub's sizes too
  quoted: a count or a config.json as public code and logs quote it; the repository is not recorded

models:
  Qwen2.5-0.5B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 494_032_768
    decoder: &qwen2_5_0_5b {model_type: qwen2, num_hidden_layers: 24, hidden_size: 896,
      intermediate_size: 4864, num_attention_heads: 14, num_key_value_heads: 2, vocab_size: 151936,
      max_position_embeddings: 32768, rope_theta: 1000000, rms_norm_eps: 1.0e-6,
      tie_word_embeddings: true}
    suffixes: {-Instruct: {}}
  Qwen2.5-1.5B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 1_543_714_304
    decoder: &qwen2_5_1_5b {<<: *qwen2_5_0_5b, num_hidden_layers: 28, hidden_size: 1536,
      intermediate_size: 8960, num_attention_heads: 12, max_position_embeddings: 131072}
    suffixes: {-Instruct: {max_position_embeddings: 32768}}
  Qwen2.5-3B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 3_085_938_688
    decoder: {<<: *qwen2_5_0_5b, num_hidden_layers: 36, hidden_size: 2048, intermediate_size: 11008,
      num_attention_heads: 16}
    suffixes: {-Instruct: {}}
  Qwen2.5-7B:
    owner: Qwen
    sources: [ome, inference-sim, llmfit]
    parameters: 7_615_616_512
    decoder: &qwen2_5_7b {model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584,
      intermediate_size: 18944, num_attention_heads: 28, num_key_value_heads: 4, vocab_size: 152064,
      max_position_embeddings: 131072, rope_theta: 1000000, rms_norm_eps: 1.0e-6}
    suffixes: {-Instruct: {max_position_embeddings: 32768}}
  Qwen2.5-14B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 14_770_033_664
    decoder: {<<: *qwen2_5_7b, num_hidden_layers: 48, hidden_size: 5120, intermediate_size: 13824,
      num_attention_heads: 40, num_key_value_heads: 8, rms_norm_eps: 1.0e-5}
    suffixes: {-Instruct: {open: [layernorm_epsilon, max_position_embeddings]}}
  Qwen2.5-32B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 32_763_876_352
    decoder: {<<: *qwen2_5_7b, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 27648,
      num_attention_heads: 40, num_key_value_heads: 8, rms_norm_eps: 1.0e-5}
    suffixes: {-Instruct: {open: [layernorm_epsilon, max_position_embeddings]}}
  Qwen2.5-72B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 72_706_203_648
    decoder: {<<: *qwen2_5_7b, num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 29568,
      num_attention_heads: 64, num_key_value_heads: 8, rms_norm_eps: 1.0e-5}
    suffixes: {-Instruct: {max_position_embeddings: 32768, open: [layernorm_epsilon]}}
  Qwen2.5-Math-1.5B:
    owner: Qwen
    sources: [litgpt, llmfit, keras-hub]
    parameters: 1_543_714_304
    decoder: {<<: *qwen2_5_1_5b, max_position_embeddings: 4096, rope_theta: 10000}
    suffixes: {-Instruct: {}}
  Qwen2.5-Math-7B:
    owner: Qwen
    sources: [litgpt, llmfit, keras-hub]
    parameters: 7_615_616_512
    decoder: &qwen2_5_math_7b {<<: *qwen2_5_7b, max_position_embeddings: 4096, rope_theta: 10000}
    suffixes: {-Instruct: {}}
  Qwen2.5-Coder-7B:
    owner: Qwen
    sources: [litgpt, llmfit]
    parameters: 7_615_616_512
    decoder: {<<: *qwen2_5_7b, max_position_embeddings: 32768}
    suffixes: {-Instruct: {}}
  Qwen2-7B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 7_615_616_512
    decoder: *qwen2_5_7b
    suffixes: {-Instruct: {max_position_embeddings: 32768}}
  DeepSeek-R1-Distill-Qwen-1.5B:
    owner: deepseek-ai
    sources: [primus, llmfit]
    parameters: 1_777_088_000
    decoder: {<<: *qwen2_5_1_5b, rope_theta: 10000, tie_word_embeddings: false}
  DeepSeek-R1-Distill-Qwen-7B:
    owner: deepseek-ai
    sources: [llmfit, quoted]
    parameters: 7_615_616_512
    decoder: {<<: *qwen2_5_math_7b, max_position_embeddings: 131072}
  Qwen1.5-MoE-A2.7B:
    owner: Qwen
    sources: [explained, llmfit]
    parameters: 14_315_784_192
    decoder: {model_type: qwen2_moe, num_hidden_layers: 24, hidden_size: 2048,
      intermediate_size: 5632, num_attention_heads: 16, num_key_value_heads: 16, vocab_size: 151936,
      max_position_embeddings: 8192, rope_theta: 1000000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 1408, num_experts: 60, num_experts_per_tok: 4}
    suffixes: {-Chat: {max_position_embeddings: 32768}}
  Qwen2.5-VL-7B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 8_292_166_656
    encoder_parameters: 676_550_144
    decoder: &qwen2_5_vl_7b {model_type: qwen2_5_vl, num_hidden_layers: 28, hidden_size: 3584,
      intermediate_size: 18944, num_attention_heads: 28, num_key_value_heads: 4, vocab_size: 152064,
      max_position_embeddings: 128000, rope_theta: 1000000, rms_norm_eps: 1.0e-6}
    encoders: {vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16,
      patch_size: 14, out_hidden_size: 3584}}
    suffixes: {-Instruct: {}}
  Qwen2.5-VL-3B:
    owner: Qwen
    sources: [mindspeed, llmfit]
    parameters: 3_754_622_976
    encoder_parameters: 668_684_288
    decoder: {<<: *qwen2_5_vl_7b, num_hidden_layers: 36, hidden_size: 2048,
      intermediate_size: 11008, num_attention_heads: 16, num_key_value_heads: 2, vocab_size: 151936,
      tie_word_embeddings: true}
    encoders: {vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16,
      patch_size: 14, out_hidden_size: 2048}}
    suffixes: {-Instruct: {}}
  Qwen2.5-VL-32B:
    owner: Qwen
    sources: [mindspeed, llmfit]
    parameters: 33_452_718_336
    encoder_parameters: 688_841_984
    decoder: {<<: *qwen2_5_vl_7b, num_hidden_layers: 64, hidden_size: 5120,
      intermediate_size: 27648, num_attention_heads: 40, num_key_value_heads: 8}
    encoders: {vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3456, num_heads: 16,
      patch_size: 14, out_hidden_size: 5120}}
    suffixes: {-Instruct: {}}
  Qwen2.5-VL-72B:
    owner: Qwen
    sources: [mindspeed, llmfit]
    parameters: 73_410_777_344
    encoder_parameters: 704_573_696
    decoder: {<<: *qwen2_5_vl_7b, num_hidden_layers: 80, hidden_size: 8192,
      intermediate_size: 29568, num_attention_heads: 64, num_key_value_heads: 8}
    encoders: {vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3456, num_heads: 16,
      patch_size: 14, out_hidden_size: 8192}}
    suffixes: {-Instruct: {}}
  Qwen2.5-Omni-7B:
    # The count is the thinker's.
    owner: Qwen
    sources: [mindspeed, tyr, transformers, quoted]
    parameters: 8_931_813_888
    encoder_parameters: 1_316_197_376
    decoder: &qwen2_5_omni_7b {<<: *qwen2_5_vl_7b, max_position_embeddings: 32768,
      model_type: qwen2_5_omni_text}
    inside: {model_type: qwen2_5_omni, key: thinker_config.text_config}
    encoders:
      vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16,
        patch_size: 14, out_hidden_size: 3584}
      audio_config: {encoder_layers: 32, d_model: 1280, encoder_ffn_dim: 5120,
        encoder_attention_heads: 20, output_dim: 3584}
  Qwen2.5-Omni-3B:
    # The count is the thinker's.
    owner: Qwen
    sources: [tyr, quoted]
    parameters: 4_703_464_448
    encoder_parameters: 1_306_360_832
    decoder: {<<: *qwen2_5_omni_7b, num_hidden_layers: 36, hidden_size: 2048,
      intermediate_size: 11008, num_attention_heads: 16, num_key_value_heads: 2, vocab_size: 151936}
    inside: {model_type: qwen2_5_omni, key: thinker_config.text_config}
    encoders:
      vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16,
        patch_size: 14, out_hidden_size: 2048}
      audio_config: {encoder_layers: 32, d_model: 1280, encoder_ffn_dim: 5120,
        encoder_attention_heads: 20, output_dim: 2048}
  Qwen3-8B:
    owner: Qwen
    sources: [aiconfigurator, maxtext, llmfit]
    parameters: 8_190_735_360
    decoder: &qwen3_8b {model_type: qwen3, num_hidden_layers: 36, hidden_size: 4096,
      intermediate_size: 12288, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128,
      vocab_size: 151936, max_position_embeddings: 40960, rope_theta: 1000000, rms_norm_eps: 1.0e-6}
    suffixes: {-Base: {max_position_embeddings: 32768}, -FP8: {quantization: fp8}}
  Qwen3-0.6B:
    owner: Qwen
    sources: [aiconfigurator, litgpt, llmfit]
    parameters: 751_632_384
    decoder: &qwen3_0_6b {<<: *qwen3_8b, num_hidden_layers: 28, hidden_size: 1024,
      intermediate_size: 3072, num_attention_heads: 16, tie_word_embeddings: true}
    suffixes: {-Base: {max_position_embeddings: 32768}, -FP8: {quantization: fp8}}
  Qwen3-1.7B:
    owner: Qwen
    sources: [aiconfigurator, maxtext, llmfit]
    parameters: 2_031_739_904
    decoder: {<<: *qwen3_0_6b, hidden_size: 2048, intermediate_size: 6144}
    suffixes: {-Base: {max_position_embeddings: 32768}, -FP8: {quantization: fp8}}
  Qwen3-4B:
    owner: Qwen
    sources: [ome, litgpt, slime, llmfit]
    parameters: 4_022_468_096
    decoder: {<<: *qwen3_8b, hidden_size: 2560, intermediate_size: 9728, tie_word_embeddings: true}
    suffixes:
      -Base: {max_position_embeddings: 32768}
      -FP8: {quantization: fp8}
      -Instruct-2507: {max_position_embeddings: 262144, rope_theta: 5000000}
      -Instruct-2507-FP8: {max_position_embeddings: 262144, rope_theta: 5000000, quantization: fp8}
      -Thinking-2507: {max_position_embeddings: 262144, rope_theta: 5000000}
      -Thinking-2507-FP8: {max_position_embeddings: 262144, rope_theta: 5000000, quantization: fp8}
  Qwen3-14B:
    owner: Qwen
    sources: [inference-sim, maxtext, keras-hub, llmfit]
    parameters: 14_768_307_200
    decoder: {<<: *qwen3_8b, num_hidden_layers: 40, hidden_size: 5120, intermediate_size: 17408,
      num_attention_heads: 40}
    suffixes: {-Base: {max_position_embeddings: 32768}, -FP8: {quantization: fp8}}
  Qwen3-32B:
    owner: Qwen
    sources: [aiconfigurator, keras-hub]
    parameters: 32_762_123_264
    decoder: {<<: *qwen3_8b, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600,
      num_attention_heads: 64}
    suffixes: {-FP8: {quantization: fp8}}
  Qwen3-Embedding-8B:
    # The count includes an output layer, which the checkpoint lacks.
    owner: Qwen
    sources: [ome, keras-hub]
    parameters: 8_188_515_328
    decoder: {<<: *qwen3_8b, vocab_size: 151665}
  Qwen3-30B-A3B:
    owner: Qwen
    sources: [aiconfigurator, litgpt, maxtext, keras-hub, llmfit]
    parameters: 30_532_122_624
    decoder: &qwen3_30b_a3b {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048,
      intermediate_size: 6144, num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128,
      vocab_size: 151936, max_position_embeddings: 40960, rope_theta: 1000000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 768, norm_topk_prob: true, num_experts: 128, num_experts_per_tok: 8}
    suffixes:
      -Base: {max_position_embeddings: 32768}
      -FP8: {quantization: fp8}
      -Instruct-2507: {max_position_embeddings: 262144, rope_theta: 10000000}
      -Instruct-2507-FP8: {max_position_embeddings: 262144, rope_theta: 10000000, quantization: fp8}
      -Thinking-2507: {max_position_embeddings: 262144, rope_theta: 10000000}
      -Thinking-2507-FP8: {max_position_embeddings: 262144, rope_theta: 10000000, quantization: fp8}
  Qwen3-235B-A22B:
    owner: Qwen
    sources: [aiconfigurator, litgpt, llmfit]
    parameters: 235_093_634_560
    decoder: {<<: *qwen3_30b_a3b, num_hidden_layers: 94, hidden_size: 4096,
      intermediate_size: 12288, num_attention_heads: 64, moe_intermediate_size: 1536}
    suffixes:
      -FP8: {quantization: fp8}
      -Instruct-2507: {max_position_embeddings: 262144, rope_theta: 5000000}
      -Instruct-2507-FP8: {max_position_embeddings: 262144, rope_theta: 5000000, quantization: fp8}
      -Thinking-2507: {max_position_embeddings: 262144, rope_theta: 5000000}
      -Thinking-2507-FP8: {max_position_embeddings: 262144, rope_theta: 5000000, quantization: fp8}
  Qwen3-Coder-30B-A3B:
    owner: Qwen
    sources: [explained, llmfit]
    parameters: 30_532_122_624
    decoder: &qwen3_coder_30b_a3b {<<: *qwen3_30b_a3b, max_position_embeddings: 262144,
      rope_theta: 10000000}
    suffixes: {-Instruct: {}, -Instruct-FP8: {quantization: fp8}}
  Qwen3-Coder-480B-A35B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 480_154_875_392
    decoder: {<<: *qwen3_coder_30b_a3b, num_hidden_layers: 62, hidden_size: 6144,
      intermediate_size: 8192, num_attention_heads: 96, num_key_value_heads: 8,
      moe_intermediate_size: 2560, num_experts: 160, router_aux_loss_coef: 0.0}
    suffixes: {-Instruct: {}, -Instruct-FP8: {quantization: fp8}}
  Qwen3-Next-80B-A3B:
    owner: Qwen
    sources: [infersim, slime, llmfit]
    parameters: 81_324_862_720
    decoder: {model_type: qwen3_next, num_hidden_layers: 48, hidden_size: 2048,
      intermediate_size: 5120, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256,
      vocab_size: 151936, max_position_embeddings: 262144, rope_theta: 10000000,
      rms_norm_eps: 1.0e-6, moe_intermediate_size: 512, num_experts: 512, num_experts_per_tok: 10}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-8B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 8_767_123_696
    encoder_parameters: 576_388_336
    decoder: &qwen3_vl_8b {num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288,
      num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, vocab_size: 151936,
      max_position_embeddings: 262144, rope_theta: 5000000, rms_norm_eps: 1.0e-6}
    inside: {model_type: qwen3_vl, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 4096, deepstack_visual_indexes: [8, 16, 24]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-2B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 2_127_532_032
    encoder_parameters: 406_957_056
    decoder: &qwen3_vl_2b {<<: *qwen3_vl_8b, num_hidden_layers: 28, hidden_size: 2048,
      intermediate_size: 6144, num_attention_heads: 16, tie_word_embeddings: true}
    inside: {model_type: qwen3_vl, key: text_config}
    encoders: {vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16,
      patch_size: 16, out_hidden_size: 2048, deepstack_visual_indexes: [5, 11, 17]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-4B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 4_437_815_808
    encoder_parameters: 415_347_712
    decoder: {<<: *qwen3_vl_2b, num_hidden_layers: 36, hidden_size: 2560, intermediate_size: 9728,
      num_attention_heads: 32}
    inside: {model_type: qwen3_vl, key: text_config}
    encoders: {vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16,
      patch_size: 16, out_hidden_size: 2560, deepstack_visual_indexes: [5, 11, 17]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-32B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 33_357_390_064
    encoder_parameters: 595_266_800
    decoder: {<<: *qwen3_vl_8b, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600,
      num_attention_heads: 64}
    inside: {model_type: qwen3_vl, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 5120, deepstack_visual_indexes: [8, 16, 24]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-30B-A3B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 31_070_754_032
    encoder_parameters: 538_631_408
    decoder: &qwen3_vl_30b_a3b {num_hidden_layers: 48, hidden_size: 2048, intermediate_size: 6144,
      num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, vocab_size: 151936,
      max_position_embeddings: 262144, rope_theta: 5000000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 768, num_experts: 128, num_experts_per_tok: 8}
    inside: {model_type: qwen3_vl_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 2048, deepstack_visual_indexes: [8, 16, 24]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-VL-235B-A22B:
    owner: Qwen
    sources: [ome, llmfit]
    parameters: 235_670_022_896
    encoder_parameters: 576_388_336
    decoder: {<<: *qwen3_vl_30b_a3b, num_hidden_layers: 94, hidden_size: 4096,
      intermediate_size: 12288, num_attention_heads: 64, moe_intermediate_size: 1536}
    inside: {model_type: qwen3_vl_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 4096, deepstack_visual_indexes: [8, 16, 24]}}
    suffixes:
      -Instruct: {}
      -Instruct-FP8: {quantization: fp8}
      -Thinking: {}
      -Thinking-FP8: {quantization: fp8}
  Qwen3-Omni-30B-A3B:
    # The count is the thinker's.
    owner: Qwen
    sources: [maxtext, quoted]
    parameters: 31_719_205_488
    encoder_parameters: 1_186_558_576
    decoder: {num_hidden_layers: 48, hidden_size: 2048, intermediate_size: 768,
      num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, vocab_size: 152064,
      max_position_embeddings: 65536, rope_theta: 1000000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 768, num_experts: 128, num_experts_per_tok: 8}
    inside: {model_type: qwen3_omni_moe, key: thinker_config.text_config}
    encoders:
      vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
        patch_size: 16, image_size: 768, out_hidden_size: 2048, deepstack_visual_indexes: [8, 16,
        24]}
      audio_config: {encoder_layers: 32, d_model: 1280, encoder_ffn_dim: 5120,
        encoder_attention_heads: 20, output_dim: 2048}
    suffixes: {-Instruct: {}, -Thinking: {}}
  Qwen3.5-27B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 27_781_427_952
    encoder_parameters: 460_730_096
    decoder: &qwen3_5_27b {num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 17408,
      num_attention_heads: 24, num_key_value_heads: 4, head_dim: 256, vocab_size: 248320,
      max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, linear_num_value_heads: 48,
      mtp_num_hidden_layers: 1, rope_parameters: {mrope_interleaved: true, mrope_section: [11, 11,
      10], rope_type: default, rope_theta: 10000000}}
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 5120, deepstack_visual_indexes: []}}
    suffixes: {-FP8: {quantization: fp8}}
  Qwen3.6-27B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 27_781_427_952
    encoder_parameters: 460_730_096
    decoder: *qwen3_5_27b
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 5120, deepstack_visual_indexes: []}}
    suffixes: {-FP8: {quantization: fp8}}
  Qwen3.5-9B:
    owner: Qwen
    sources: [tt-metal, llmfit]
    parameters: 9_653_104_368
    encoder_parameters: 456_010_480
    decoder: &qwen3_5_9b {<<: *qwen3_5_27b, num_hidden_layers: 32, hidden_size: 4096,
      intermediate_size: 12288, num_attention_heads: 16, linear_num_value_heads: 32}
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 4096, deepstack_visual_indexes: []}}
    suffixes: {-Base: {}}
  Qwen3.5-4B:
    owner: Qwen
    sources: [torchtitan, slime, llmfit]
    parameters: 4_659_865_088
    encoder_parameters: 333_514_240
    decoder: &qwen3_5_4b {<<: *qwen3_5_9b, hidden_size: 2560, intermediate_size: 9216,
      tie_word_embeddings: true}
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16,
      patch_size: 16, out_hidden_size: 2560, deepstack_visual_indexes: []}}
    suffixes: {-Base: {}}
  Qwen3.5-2B:
    owner: Qwen
    sources: [torchtitan, llmfit]
    parameters: 2_274_069_824
    encoder_parameters: 331_416_576
    decoder: &qwen3_5_2b {<<: *qwen3_5_4b, num_hidden_layers: 24, hidden_size: 2048,
      intermediate_size: 6144, num_attention_heads: 8, num_key_value_heads: 2,
      linear_num_value_heads: 16}
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16,
      patch_size: 16, out_hidden_size: 2048, deepstack_visual_indexes: []}}
    suffixes: {-Base: {}}
  Qwen3.5-0.8B:
    owner: Qwen
    sources: [torchtitan, slime, llmfit]
    parameters: 873_438_784
    encoder_parameters: 100_592_896
    decoder: {<<: *qwen3_5_2b, hidden_size: 1024, intermediate_size: 3584}
    inside: {model_type: qwen3_5, key: text_config}
    encoders: {vision_config: {depth: 12, hidden_size: 768, intermediate_size: 3072, num_heads: 12,
      patch_size: 16, out_hidden_size: 1024, deepstack_visual_indexes: []}}
    suffixes: {-Base: {}}
  Qwen3.5-35B-A3B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 35_951_822_704
    encoder_parameters: 446_571_248
    decoder: &qwen3_5_35b_a3b {num_hidden_layers: 40, hidden_size: 2048, num_attention_heads: 16,
      num_key_value_heads: 2, head_dim: 256, vocab_size: 248320, max_position_embeddings: 262144,
      rms_norm_eps: 1.0e-6, moe_intermediate_size: 512, mtp_num_hidden_layers: 1, num_experts: 256,
      num_experts_per_tok: 8, rope_parameters: {mrope_interleaved: true, mrope_section: [11, 11,
      10], rope_type: default, rope_theta: 10000000}}
    inside: {model_type: qwen3_5_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 2048, deepstack_visual_indexes: []}}
    suffixes: {-Base: {}, -FP8: {quantization: fp8}}
  Qwen3.6-35B-A3B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 35_951_822_704
    encoder_parameters: 446_571_248
    decoder: *qwen3_5_35b_a3b
    inside: {model_type: qwen3_5_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 2048, deepstack_visual_indexes: []}}
    suffixes: {-FP8: {quantization: fp8}}
  Qwen3.5-122B-A10B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 125_086_497_008
    encoder_parameters: 451_290_864
    decoder: {<<: *qwen3_5_35b_a3b, num_hidden_layers: 48, hidden_size: 3072,
      num_attention_heads: 32, linear_num_value_heads: 64, moe_intermediate_size: 1024,
      shared_expert_intermediate_size: 1024}
    inside: {model_type: qwen3_5_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 3072, deepstack_visual_indexes: []}}
    suffixes: {-FP8: {quantization: fp8}}
  Qwen3.5-397B-A17B:
    owner: Qwen
    sources: [aiconfigurator, llmfit]
    parameters: 403_397_928_944
    encoder_parameters: 456_010_480
    decoder: {<<: *qwen3_5_35b_a3b, num_hidden_layers: 60, hidden_size: 4096,
      num_attention_heads: 32, linear_num_value_heads: 64, moe_intermediate_size: 1024,
      num_experts: 512, num_experts_per_tok: 10, shared_expert_intermediate_size: 1024}
    inside: {model_type: qwen3_5_moe, key: text_config}
    encoders: {vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16,
      patch_size: 16, out_hidden_size: 4096, deepstack_visual_indexes: []}}
    suffixes: {-FP8: {quantization: fp8}}
  InternVL3_5-30B-A3B:
    owner: OpenGVLab
    sources: [xtuner, llmfit]
    parameters: 30_848_730_112
    encoder_parameters: 316_607_488
    decoder: *qwen3_30b_a3b
    inside: {model_type: internvl_chat, key: llm_config}
    encoders: {vision_config: {num_hidden_layers: 24, hidden_size: 1024, intermediate_size: 4096,
      num_attention_heads: 16, patch_size: 14, image_size: 448}}
    open: [max_position_embeddings]
    suffixes: {-HF: {}, -Instruct: {}}
  Llama-3.1-8B:
    owner: meta-llama
    prefix: Meta-
    sources: [aiconfigurator, litgpt, llmfit]
    parameters: 8_030_261_248
    decoder: &llama_3_1_8b {model_type: llama, num_hidden_layers: 32, hidden_size: 4096,
      intermediate_size: 14336, num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 128256,
      max_position_embeddings: 131072, rope_theta: 500000, rms_norm_eps: 1.0e-5,
      rope_scaling: {factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
      original_max_position_embeddings: 8192, rope_type: llama3}}
    suffixes: {-Instruct: {}}
  Llama-3.1-70B:
    owner: meta-llama
    prefix: Meta-
    sources: [inference-sim, aiconfigurator, llmfit]
    parameters: 70_553_706_496
    decoder: &llama_3_1_70b {<<: *llama_3_1_8b, num_hidden_layers: 80, hidden_size: 8192,
      intermediate_size: 28672, num_attention_heads: 64}
    suffixes: {-Instruct: {}}
  Llama-3.1-405B:
    owner: meta-llama
    prefix: Meta-
    sources: [aiconfigurator, litgpt, llmfit]
    parameters: 405_853_388_800
    decoder: {<<: *llama_3_1_8b, num_hidden_layers: 126, hidden_size: 16384,
      intermediate_size: 53248, num_attention_heads: 128}
    suffixes: {-Instruct: {}}
  Llama-3.3-70B:
    owner: meta-llama
    sources: [frontier, litgpt, llmfit]
    parameters: 70_553_706_496
    decoder: {<<: *llama_3_1_70b, head_dim: 128}
    suffixes: {-Instruct: {}}
  Llama-3.2-1B:
    owner: meta-llama
    sources: [ome, litgpt, llmfit]
    parameters: 1_235_814_400
    decoder: &llama_3_2_1b {<<: *llama_3_1_8b, num_hidden_layers: 16, hidden_size: 2048,
      intermediate_size: 8192, head_dim: 64, tie_word_embeddings: true, rope_scaling: {factor: 32.0,
      high_freq_factor: 4.0, low_freq_factor: 1.0, original_max_position_embeddings: 8192,
      rope_type: llama3}}
    suffixes: {-Instruct: {}}
  Llama-3.2-3B:
    owner: meta-llama
    sources: [ome, litgpt, llmfit]
    parameters: 3_212_749_824
    decoder: {<<: *llama_3_2_1b, num_hidden_layers: 28, hidden_size: 3072, num_attention_heads: 24,
      head_dim: 128}
    suffixes: {-Instruct: {}}
  Llama-3-8B:
    owner: meta-llama
    prefix: Meta-
    sources: [litgpt, maxtext, llmfit]
    parameters: 8_030_261_248
    decoder: {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336,
      num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 128256,
      max_position_embeddings: 8192, rope_theta: 500000, rms_norm_eps: 1.0e-5}
    suffixes: {-Instruct: {}}
  Llama-4-Scout-17B-16E:
    owner: meta-llama
    sources: [aiconfigurator, inference-sim, llmfit]
    parameters: 109B
    decoder: {num_hidden_layers: 48, hidden_size: 5120, intermediate_size: 8192,
      num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, vocab_size: 202048,
      max_position_embeddings: 10485760, rope_theta: 500000, rms_norm_eps: 1.0e-5,
      intermediate_size_mlp: 16384, num_experts_per_tok: 1, num_local_experts: 16,
      rope_scaling: {factor: 16.0, high_freq_factor: 1.0, low_freq_factor: 1.0,
      original_max_position_embeddings: 8192, rope_type: llama3}}
    inside: {model_type: llama4, key: text_config}
    open: [max_position_embeddings]
    suffixes: {-Instruct: {}}
  deepseek-llm-7b:
    owner: deepseek-ai
    sources: [llmfit, quoted]
    parameters: 6_910_365_696
    decoder: {model_type: llama, num_hidden_layers: 30, hidden_size: 4096, intermediate_size: 11008,
      num_attention_heads: 32, num_key_value_heads: 32, vocab_size: 102400,
      max_position_embeddings: 4096, rope_theta: 10000, rms_norm_eps: 1.0e-6}
    suffixes: {-base: {}, -chat: {}}
  Mistral-7B-v0.1:
    owner: mistralai
    sources: [ome, llmfit]
    parameters: 7_241_732_096
    decoder: {model_type: mistral, num_hidden_layers: 32, hidden_size: 4096,
      intermediate_size: 14336, num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 32000,
      max_position_embeddings: 32768, rope_theta: 10000, rms_norm_eps: 1.0e-5}
  Mixtral-8x7B:
    owner: mistralai
    sources: [aiconfigurator, litgpt, keras-hub]
    parameters: 46_702_792_704
    decoder: &mixtral_8x7b {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096,
      intermediate_size: 14336, num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 32000,
      max_position_embeddings: 32768, rope_theta: 1000000, rms_norm_eps: 1.0e-5,
      num_experts_per_tok: 2, num_local_experts: 8, router_aux_loss_coef: 0.02}
    suffixes: {-v0.1: {}, -Instruct-v0.1: {}}
  Mixtral-8x22B:
    owner: mistralai
    sources: [aiconfigurator, litgpt, llmfit]
    parameters: 140.6B
    decoder: {<<: *mixtral_8x7b, num_hidden_layers: 56, hidden_size: 6144, intermediate_size: 16384,
      num_attention_heads: 48, max_position_embeddings: 65536, router_aux_loss_coef: 0.001}
    suffixes: {-v0.1: {}, -Instruct-v0.1: {vocab_size: 32768}}
  DeepSeek-V2-Lite:
    owner: deepseek-ai
    sources: [inference-sim, llmfit]
    parameters: 15_706_484_224
    decoder: &deepseek_v2_lite {model_type: deepseek_v2, num_hidden_layers: 27, hidden_size: 2048,
      intermediate_size: 10944, num_attention_heads: 16, num_key_value_heads: 16,
      vocab_size: 102400, max_position_embeddings: 163840, rope_theta: 10000, rms_norm_eps: 1.0e-6,
      first_k_dense_replace: 1, moe_intermediate_size: 1408, n_group: 1, n_routed_experts: 64,
      num_experts_per_tok: 6, q_lora_rank: null, rope_scaling: {factor: 40, mscale: 0.707,
      mscale_all_dim: 0.707, original_max_position_embeddings: 4096, type: yarn}, topk_group: 1}
    suffixes: {-Chat: {}}
  DeepSeek-V2:
    owner: deepseek-ai
    sources: [explained]
    parameters: 235_741_434_880
    decoder: {<<: *deepseek_v2_lite, num_hidden_layers: 60, hidden_size: 5120,
      intermediate_size: 12288, num_attention_heads: 128, num_key_value_heads: 128,
      moe_intermediate_size: 1536, n_group: 8, n_routed_experts: 160, routed_scaling_factor: 16.0,
      topk_group: 3, topk_method: group_limited_greedy, q_lora_rank: 1536}
  DeepSeek-V3:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 684_531_386_000
    decoder: &deepseek_v3 {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168,
      intermediate_size: 18432, num_attention_heads: 128, num_key_value_heads: 128,
      vocab_size: 129280, max_position_embeddings: 163840, rope_theta: 10000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 2048, n_routed_experts: 256, num_experts_per_tok: 8,
      rope_scaling: {factor: 40, mscale_all_dim: 1.0, original_max_position_embeddings: 4096,
      type: yarn}}
    quantization: fp8
    suffixes: {-Base: {}, "-0324": {}, -BF16: {quantization: null}}
  DeepSeek-R1:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 684_531_386_000
    decoder: *deepseek_v3
    quantization: fp8
    suffixes: {"-0528": {}, -BF16: {quantization: null}}
  DeepSeek-V3.1:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 684_531_386_000
    decoder: *deepseek_v3
    quantization: fp8
    suffixes: {-BF16: {quantization: null}}
  DeepSeek-V3.2:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 685_396_921_376
    decoder: {<<: *deepseek_v3, model_type: deepseek_v32, num_nextn_predict_layers: 1}
    quantization: fp8
    suffixes: {-Exp: {}, -BF16: {quantization: null}}
  DeepSeek-V4-Flash:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 292_021_347_282
    decoder: &deepseek_v4_flash {model_type: deepseek_v4, num_hidden_layers: 43, hidden_size: 4096,
      num_attention_heads: 64, num_key_value_heads: 1, head_dim: 512, vocab_size: 129280,
      max_position_embeddings: 1048576, rope_theta: 10000, rms_norm_eps: 1.0e-6,
      moe_intermediate_size: 2048, n_routed_experts: 256, num_experts_per_tok: 6, expert_dtype: fp4,
      rope_scaling: {factor: 16, original_max_position_embeddings: 65536, type: yarn},
      compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
      4, 0]}
    quantization: fp8
    suffixes: {-Base: {expert_dtype: null}}
  DeepSeek-V4-Pro:
    owner: deepseek-ai
    sources: [aiconfigurator, llmfit]
    parameters: 1_600_790_440_862
    decoder: {<<: *deepseek_v4_flash, num_hidden_layers: 61, hidden_size: 7168,
      num_attention_heads: 128, index_topk: 1024, moe_intermediate_size: 3072,
      n_routed_experts: 384, o_groups: 16, q_lora_rank: 1536, routed_scaling_factor: 2.5,
      compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
      4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]}
    quantization: fp8
    suffixes: {-Base: {expert_dtype: null}}
  Moonlight-16B-A3B:
    owner: moonshotai
    sources: [veomni, slime, llmfit]
    parameters: 15_960_111_936
    decoder: &moonlight_16b_a3b {model_type: deepseek_v3, num_hidden_layers: 27, hidden_size: 2048,
      intermediate_size: 11264, num_attention_heads: 16, num_key_value_heads: 16,
      vocab_size: 163840, max_position_embeddings: 8192, rope_theta: 50000, rms_norm_eps: 1.0e-5,
      aux_loss_alpha: 0.001, first_k_dense_replace: 1, moe_intermediate_size: 1408, n_group: 1,
      n_routed_experts: 64, n_shared_experts: 2, num_experts_per_tok: 6,
      num_nextn_predict_layers: 0, q_lora_rank: null, routed_scaling_factor: 2.446, topk_group: 1}
    suffixes: {-Instruct: {}}
  Kimi-VL-A3B:
    owner: moonshotai
    sources: [automodel, quoted, llmfit]
    parameters: 16_407_657_776
    encoder_parameters: 447_545_840
    decoder: {<<: *moonlight_16b_a3b, max_position_embeddings: 131072, rope_theta: 800000}
    inside: {model_type: kimi_vl, key: text_config}
    encoders: {vision_config: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304,
      num_attention_heads: 16, patch_size: 14}}
    open: [layernorm_epsilon, moe_aux_loss_coeff]
    suffixes: {-Instruct: {}, -Thinking: {}}
  Kimi-K2:
    owner: moonshotai
    sources: [aiconfigurator, llmfit]
    parameters: 1_026_470_731_056
    decoder: &kimi_k2 {model_type: kimi_k2, num_hidden_layers: 61, hidden_size: 7168,
      intermediate_size: 18432, num_attention_heads: 64, num_key_value_heads: 64,
      vocab_size: 163840, max_position_embeddings: 131072, rope_theta: 50000, rms_norm_eps: 1.0e-6,
      aux_loss_alpha: 0.001, first_k_dense_replace: 1, moe_intermediate_size: 2048, n_group: 1,
      n_routed_experts: 384, num_experts_per_tok: 8, num_nextn_predict_layers: 0,
      routed_scaling_factor: 2.827, rope_scaling: {beta_fast: 1.0, factor: 32.0,
      mscale_all_dim: 1.0, original_max_position_embeddings: 4096, type: yarn}, topk_group: 1}
    quantization: fp8
    suffixes:
      -Instruct: {}
      -Base: {}
      -BF16: {quantization: null}
      -Instruct-BF16: {quantization: null}
  Kimi-K2-Thinking:
    owner: moonshotai
    sources: [slime, miles, llmfit]
    parameters: 1T
    decoder: {<<: *kimi_k2, max_position_embeddings: 262144, rms_norm_eps: 1.0e-5,
      rope_scaling: {beta_fast: 1.0, factor: 64.0, mscale_all_dim: 1.0,
      original_max_position_embeddings: 4096, type: yarn}}
    quantization: compressed-tensors
    suffixes: {-BF16: {quantization: null}}
  Kimi-K2.5:
    owner: moonshotai
    sources: [aiconfigurator, llmfit]
    parameters: 1T
    decoder: {<<: *kimi_k2, max_position_embeddings: 262144, rms_norm_eps: 1.0e-5,
      rope_scaling: {factor: 64.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096,
      type: yarn}}
    inside: {model_type: kimi_k25, key: text_config}
    encoders: {vision_config: {vt_num_hidden_layers: 27, vt_hidden_size: 1152,
      vt_intermediate_size: 4304, vt_num_attention_heads: 16, patch_size: 14}}
    quantization: compressed-tensors
    suffixes: {-BF16: {quantization: null}}
  GLM-4.5-Air:
    owner: zai-org
    sources: [explained]
    parameters: 110_468_824_832
    decoder: &glm_4_5_air {model_type: glm4_moe, num_hidden_layers: 46, hidden_size: 4096,
      intermediate_size: 10944, num_attention_heads: 96, num_key_value_heads: 8, head_dim: 128,
      vocab_size: 151552, max_position_embeddings: 131072, rope_theta: 1000000,
      rms_norm_eps: 1.0e-5, attention_bias: true, moe_intermediate_size: 1408,
      n_routed_experts: 128, num_experts_per_tok: 8}
    suffixes: {-FP8: {quantization: fp8}}
  GLM-4.5:
    owner: zai-org
    sources: [explained]
    parameters: 358_337_791_296
    decoder: &glm_4_5 {<<: *glm_4_5_air, num_hidden_layers: 92, hidden_size: 5120,
      intermediate_size: 12288, first_k_dense_replace: 3, moe_intermediate_size: 1536,
      n_routed_experts: 160, routed_scaling_factor: 2.5, use_qk_norm: true}
    suffixes: {-FP8: {quantization: fp8}}
  GLM-4.6:
    owner: zai-org
    sources: [slime, llmfit]
    parameters: 356_785_898_816
    decoder: &glm_4_6 {<<: *glm_4_5, max_position_embeddings: 202752}
    suffixes: {-FP8: {quantization: fp8}}
  GLM-4.7:
    owner: zai-org
    sources: [explained]
    parameters: 358_337_791_296
    decoder: *glm_4_6
    suffixes: {-FP8: {quantization: fp8}}
  GLM-4.7-Flash:
    owner: zai-org
    sources: [transformers, slime, llmfit]
    parameters: 31_221_488_576
    decoder: {model_type: glm4_moe_lite, num_hidden_layers: 47, hidden_size: 2048,
      intermediate_size: 10240, num_attention_heads: 20, num_key_value_heads: 20,
      vocab_size: 154880, max_position_embeddings: 202752, rope_theta: 1000000,
      rms_norm_eps: 1.0e-5, n_routed_experts: 64, num_experts_per_tok: 4,
      moe_intermediate_size: 1536, num_nextn_predict_layers: 1}
  GLM-4.5V:
    owner: zai-org
    sources: [bridge, transformers, llmfit]
    parameters: 107_710_933_120
    encoder_parameters: 858_681_856
    decoder: {<<: *glm_4_5_air, max_position_embeddings: 65536, rope_theta: 10000,
      model_type: glm4v_moe_text}
    inside: {model_type: glm4v_moe, key: text_config}
    encoders: {vision_config: {depth: 24, hidden_size: 1536, intermediate_size: 10944,
      num_heads: 12, patch_size: 14, image_size: 336, out_hidden_size: 4096}}
    suffixes: {-FP8: {quantization: fp8}}
  GLM-4-9B-0414:
    owner: zai-org
    sources: [transformers, slime, llmfit]
    parameters: 9_400_279_040
    decoder: &glm_4_9b_0414 {model_type: glm4, num_hidden_layers: 40, hidden_size: 4096,
      intermediate_size: 13696, num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128,
      vocab_size: 151552, max_position_embeddings: 32768, rope_theta: 10000, rms_norm_eps: 1.0e-5}
  GLM-Z1-9B-0414:
    owner: zai-org
    sources: [transformers, slime, llmfit]
    parameters: 9B
    decoder: *glm_4_9b_0414
  GLM-5:
    owner: zai-org
    sources: [aiconfigurator, llmfit]
    parameters: 753_864_139_008
    decoder: &glm_5 {model_type: glm_moe_dsa, num_hidden_layers: 78, hidden_size: 6144,
      intermediate_size: 12288, num_attention_heads: 64, num_key_value_heads: 64,
      vocab_size: 154880, max_position_embeddings: 202752, rope_theta: 1000000,
      rms_norm_eps: 1.0e-5, moe_intermediate_size: 2048, n_routed_experts: 256,
      num_experts_per_tok: 8}
    suffixes: {-FP8: {quantization: fp8}}
  GLM-5.1:
    owner: zai-org
    sources: [aiconfigurator, llmfit]
    parameters: 753_864_139_008
    decoder: *glm_5
    suffixes: {-FP8: {quantization: fp8}}
  GLM-5.2:
    owner: zai-org
    sources: [aiconfigurator, bridge]
    parameters: 753_329_940_480
    decoder: {<<: *glm_5, max_position_embeddings: 1048576, rope_theta: 8000000,
      index_skip_topk_offset: 3, index_topk_freq: 4}
    suffixes: {-FP8: {quantization: fp8}}
  Nemotron-3-Nano-30B-A3B:
    owner: nvidia
    prefix: NVIDIA-
    sources: [aiconfigurator, llmfit]
    parameters: 31_577_937_344
    decoder: &nemotron_3_nano_30b_a3b {model_type: nemotron_h, num_hidden_layers: 52,
      hidden_size: 2688, intermediate_size: 1856, num_attention_heads: 32, num_key_value_heads: 2,
      head_dim: 128, vocab_size: 131072, max_position_embeddings: 262144,
      hybrid_override_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
      mamba_num_heads: 64, moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712,
      n_routed_experts: 128, num_experts_per_tok: 6, routed_scaling_factor: 2.5}
    suffixes: {-BF16: {}, -Base-BF16: {}, -FP8: {quantization: fp8}}
  Nemotron-3.5-Lightning-30B-A3B:
    owner: nvidia
    prefix: NVIDIA-
    sources: [aiconfigurator, bridge]
    parameters: 32_913_266_240
    decoder: {<<: *nemotron_3_nano_30b_a3b, max_position_embeddings: 1048576,
      num_nextn_predict_layers: 1}
    open: [max_position_embeddings]
    suffixes: {-BF16: {}}
  Nemotron-3-Super-120B-A12B:
    owner: nvidia
    prefix: NVIDIA-
    sources: [aiconfigurator, llmfit]
    parameters: 123_611_012_096
    decoder: {<<: *nemotron_3_nano_30b_a3b, num_hidden_layers: 88, hidden_size: 4096,
      intermediate_size: 2688,
      hybrid_override_pattern: "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
      moe_intermediate_size: 2688, moe_latent_size: 1024, moe_shared_expert_intermediate_size: 5376,
      n_routed_experts: 512, num_experts_per_tok: 22, num_nextn_predict_layers: 1,
      routed_scaling_factor: 5.0, mamba_num_heads: 128}
    suffixes:
      -BF16: {}
      -Base-BF16: {max_position_embeddings: 1048576}
      -FP8: {quantization: fp8}
  Nemotron-3-Nano-Omni-30B-A3B:
    owner: nvidia
    prefix: NVIDIA-
    sources: [automodel, bridge, quoted]
    parameters: 33_015_546_816
    encoder_parameters: 1_437_609_472
    decoder: *nemotron_3_nano_30b_a3b
    inside: {model_type: NemotronH_Nano_Omni_Reasoning_V3, key: llm_config}
    encoders:
      vision_config: {num_hidden_layers: 32, hidden_size: 1280, num_attention_heads: 16,
        patch_size: 16}
      sound_config: {hidden_size: 1024}
    open: [max_position_embeddings]
    suffixes: {-Reasoning: {}, -Reasoning-BF16: {}}
  Nemotron-Nano-9B-v2:
    owner: nvidia
    prefix: NVIDIA-
    sources: [bridge, llmfit]
    parameters: 8_888_227_328
    decoder: &nemotron_nano_9b_v2 {model_type: nemotron_h, num_hidden_layers: 56, hidden_size: 4480,
      intermediate_size: 15680, num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128,
      vocab_size: 131072, max_position_embeddings: 131072, mamba_head_dim: 80,
      hybrid_override_pattern: "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
    suffixes: {-Base: {}}
  Nemotron-Nano-12B-v2:
    owner: nvidia
    prefix: NVIDIA-
    sources: [bridge, llmfit]
    parameters: 12B
    decoder: {<<: *nemotron_nano_9b_v2, num_hidden_layers: 62, hidden_size: 5120,
      intermediate_size: 20480,
      hybrid_override_pattern: "M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M-"}
    suffixes: {-Base: {}}
  gpt-oss-20b:
    owner: openai
    sources: [aiconfigurator, keras-hub]
    parameters: 20_914_757_184
    decoder: &gpt_oss_20b {model_type: gpt_oss, num_hidden_layers: 24, hidden_size: 2880,
      intermediate_size: 2880, num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64,
      vocab_size: 201088, max_position_embeddings: 131072, rope_theta: 150000, rms_norm_eps: 1.0e-5,
      num_experts_per_tok: 4, num_local_experts: 32, router_aux_loss_coef: 0.9}
    quantization: mxfp4
    suffixes: {-BF16: {quantization: null}}
  gpt-oss-120b:
    owner: openai
    sources: [aiconfigurator, keras-hub]
    parameters: 116_829_156_672
    decoder: {<<: *gpt_oss_20b, num_hidden_layers: 36, num_local_experts: 128}
    quantization: mxfp4
    suffixes: {-BF16: {quantization: null}}
  MiMo-7B:
    owner: XiaomiMiMo
    sources: [aiconfigurator, slime, llmfit]
    parameters: 7_833_409_536
    decoder: {model_type: mimo, num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 11008,
      num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, vocab_size: 151680,
      max_position_embeddings: 32768, rope_theta: 640000, rms_norm_eps: 1.0e-5,
      num_nextn_predict_layers: 1}
    suffixes: {-Base: {}, -RL: {}}
  MiMo-V2-Flash:
    owner: XiaomiMiMo
    sources: [aiconfigurator, llmfit]
    parameters: 309_785_318_400
    decoder: {model_type: mimo_v2_flash, num_hidden_layers: 48, hidden_size: 4096,
      intermediate_size: 16384, num_attention_heads: 64, num_key_value_heads: 4, head_dim: 192,
      vocab_size: 152576, max_position_embeddings: 262144, rope_theta: 5000000,
      moe_intermediate_size: 2048, n_routed_experts: 256, num_experts_per_tok: 8,
      routed_scaling_factor: null}
    quantization: fp8
  MiniMax-M2:
    owner: MiniMaxAI
    sources: [msmodeling, slime, llmfit]
    parameters: 228_703_644_928
    decoder: &minimax_m2 {model_type: minimax_m2, num_hidden_layers: 62, hidden_size: 3072,
      intermediate_size: 1536, num_attention_heads: 48, num_key_value_heads: 8, head_dim: 128,
      vocab_size: 200064, max_position_embeddings: 196608, rope_theta: 5000000,
      rms_norm_eps: 1.0e-6, num_experts_per_tok: 8, num_local_experts: 256, rotary_dim: 64}
    quantization: fp8
  MiniMax-M2.5:
    owner: MiniMaxAI
    sources: [aiconfigurator, llmfit]
    parameters: 228_703_644_928
    decoder: *minimax_m2
    quantization: fp8
  MiniMax-M3:
    owner: MiniMaxAI
    sources: [explained]
    parameters: 427_040_140_160
    decoder: {num_hidden_layers: 60, hidden_size: 6144, intermediate_size: 3072,
      num_attention_heads: 64, num_key_value_heads: 4, head_dim: 128, vocab_size: 200064,
      max_position_embeddings: 1048576, rope_theta: 5000000, rms_norm_eps: 1.0e-6,
      dense_intermediate_size: 12288, moe_layer_freq: [0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1], num_experts_per_tok: 4, num_local_experts: 128,
      sparse_attention_config: {sparse_block_size: 128, sparse_topk_blocks: 16}}
    inside: {model_type: minimax_m3_vl, key: text_config}
    encoders: {vision_config: {num_hidden_layers: 32, hidden_size: 1280, intermediate_size: 5120,
      num_attention_heads: 16, patch_size: 14, image_size: 2016}}
  OLMoE-1B-7B:
    owner: allenai
    sources: [explained, llmfit]
    parameters: 6_919_161_856
    decoder: {model_type: olmoe, num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 1024,
      num_attention_heads: 16, num_key_value_heads: 16, vocab_size: 50304,
      max_position_embeddings: 4096, rope_theta: 10000, num_experts: 64, num_experts_per_tok: 8}
    suffixes: {"-0924": {}, -0924-Instruct: {}, "-0125": {}, -0125-Instruct: {}}
  Hy3-preview:
    owner: tencent
    sources: [explained]
    parameters: 298_786_155_776
    decoder: {model_type: hy_v3, num_hidden_layers: 80, hidden_size: 4096, intermediate_size: 13312,
      num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128, vocab_size: 120832,
      max_position_embeddings: 262144, rope_theta: 11158840, rms_norm_eps: 1.0e-5,
      moe_intermediate_size: 1536, num_experts: 192, num_experts_per_tok: 8,
      num_nextn_predict_layers: 1}
  ERNIE-4.5-0.3B:
    owner: baidu
    sources: [transformers, llmfit, quoted]
    parameters: 360_748_032
    decoder: {model_type: ernie4_5, num_hidden_layers: 18, hidden_size: 1024,
      intermediate_size: 3072, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 128,
      vocab_size: 103424, max_position_embeddings: 131072, rope_theta: 500000, rms_norm_eps: 1.0e-5,
      tie_word_embeddings: true}
    suffixes: {-PT: {}}
  ERNIE-4.5-21B-A3B:
    owner: baidu
    sources: [transformers, llmfit]
    parameters: 21_825_437_888
    decoder: {model_type: ernie4_5_moe, num_hidden_layers: 28, hidden_size: 2560,
      intermediate_size: 12288, num_attention_heads: 20, num_key_value_heads: 4, vocab_size: 103424,
      max_position_embeddings: 131072, rope_theta: 500000, rms_norm_eps: 1.0e-5,
      tie_word_embeddings: true, moe_intermediate_size: 1536, moe_k: 6, moe_num_experts: 64}
    suffixes: {-PT: {}, -Thinking: {}}
  dots.llm1:
    owner: rednote-hilab
    sources: [mlxcel, llmfit]
    parameters: 142_774_381_696
    decoder: {model_type: dots1, num_hidden_layers: 62, hidden_size: 4096, intermediate_size: 10944,
      num_attention_heads: 32, num_key_value_heads: 32, vocab_size: 152064,
      max_position_embeddings: 32768, rope_theta: 10000000, rms_norm_eps: 1.0e-5,
      first_k_dense_replace: 1, moe_intermediate_size: 1408, n_routed_experts: 128,
      n_shared_experts: 2, num_experts_per_tok: 6, norm_topk_prob: true, routed_scaling_factor: 2.5}
    suffixes: {.inst: {}}
  K-EXAONE-236B-A23B:
    owner: LGAI-EXAONE
    sources: [tensorrt-llm, llmfit]
    parameters: 237_099_669_632
    decoder: {model_type: exaone_moe, num_hidden_layers: 48, hidden_size: 6144,
      intermediate_size: 18432, num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128,
      vocab_size: 153600, max_position_embeddings: 262144, rope_theta: 1000000,
      rms_norm_eps: 1.0e-5, moe_intermediate_size: 2048, num_experts: 128, num_experts_per_tok: 8,
      sliding_window: 128}
    open: [mtp_num_layers]
  Step-3.5-Flash:
    # The rotary values are those of its full attention.
    owner: stepfun-ai
    sources: [explained]
    parameters: 199_384_301_376
    decoder: &step_3_5_flash {model_type: step3p5, num_hidden_layers: 45, hidden_size: 4096,
      intermediate_size: 11264, num_attention_heads: 64, head_dim: 128, vocab_size: 128896,
      max_position_embeddings: 262144, rope_theta: 5000000, layer_types: [full_attention,
      sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
      sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention,
      sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
      full_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
      sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention,
      sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
      full_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, full_attention],
      moe_intermediate_size: 1280, moe_num_experts: 288, moe_router_scaling_factor: 3.0,
      moe_top_k: 8, num_nextn_predict_layers: 3, partial_rotary_factors: 0.5,
      rope_scaling: {rope_type: llama3, factor: 2.0, high_freq_factor: 32.0, low_freq_factor: 1.0,
      original_max_position_embeddings: 131072}, sliding_window: 512}
    suffixes: {-FP8: {quantization: fp8}}
  Step-3.7-Flash:
    owner: stepfun-ai
    sources: [aiconfigurator, automodel, bridge]
    parameters: 198B
    decoder: *step_3_5_flash
    inside: {model_type: step3p7, key: text_config}
    encoders: {vision_config: {layers: 47, width: 1536, heads: 16, patch_size: 14, image_size: 728}}
    open: [rotary_base]
    suffixes: {-FP8: {quantization: fp8}}
