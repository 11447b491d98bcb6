# The rules that `kernels: triton` adds, in the form of those in quirks.yaml. None may change a lock, so that both kinds
# of kernels share an environment.
#   dtypes    those that it can run in
#   experts   the rule is only for a mixture-of-experts model
#   setting   the rule is only for an entry that has this one among its `settings`
- package: vllm
  dtypes: [float16]
  env: {TRITON_INTERPRET: "1"}
  shims: [no_pinned_memory, triton_interpreter, vllm_gpu_lora, vllm_lora_blocks]
  reason: Triton's interpreter has no bfloat16, and vLLM's LoRA kernels take no float32.

- package: vllm
  setting: attention
  shims: [vllm_triton_attention]
  reason: Without the setting, attention runs on the compiled CPU kernel, which is faster.

- package: vllm
  experts: true
  shims: [vllm_triton_experts, vllm_topk_softmax, vllm_moe_align, vllm_moe_lora_align, vllm_moe_sum]
  reason: Tokens are routed to the experts by CUDA operators.

- package: sglang
  dtypes: [float16, float32]
  env: {TRITON_INTERPRET: "1"}
  shims: [triton_interpreter, sglang_lora_blocks]
  reason: Triton's interpreter has no bfloat16.

- package: sglang
  experts: true
  shims: [sglang_moe_blocks, sglang_moe_lora_call, sglang_moe_align, sglang_moe_lora_align]
  reason: Tokens are routed to the experts by CUDA operators.
