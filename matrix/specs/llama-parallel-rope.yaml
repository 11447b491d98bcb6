# Llama in float16 and bfloat16, on one GPU and on two, with dynamic RoPE scaling. The model is gated: set HF_TOKEN.
# Looks for: a boundary along `dtype` or `tensor_parallel`; and whether vLLM scales positions as transformers does,
# which only rescales past the model's own length. If not, `base` differs, with an error that grows with position.
model: meta-llama/Meta-Llama-3-8B-Instruct
adapters:
  plain: {synthetic: plain}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 32}
device: cuda

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}
  settings: {rope_scaling: &dynamic {rope_type: dynamic, factor: 2.0}}

matrix:
  - engine: vllm
    dtype: [float16, bfloat16]
    packages: {vllm: 0.31.0}
    settings: {tensor_parallel: [1, 2], rope_scaling: *dynamic}
