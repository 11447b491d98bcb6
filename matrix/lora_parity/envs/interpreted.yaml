# The rules that `kernels: triton` adds, in the form of those in quirks.yaml. None may change a lock, so that both kinds
# of kernels share an environment.
#   dtypes    those that it can run in
#   model_has the rule is only for a model whose config sets one of these keys, and which vLLM's CPU code can't run
#   subject   the rule is only for this kind of subject
#   skip      runs are skipped, unless their entry chooses an `attention`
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
  model_has: &experts [num_experts, num_local_experts, n_routed_experts]
  shims: [vllm_triton_experts, vllm_topk_softmax, vllm_moe_align, vllm_moe_lora_align, vllm_moe_sum]
  reason: Tokens are routed to the experts by CUDA operators.

- package: vllm
  model_has: [swiglu_limit]
  shims: [vllm_swiglu]
  reason: gpt-oss's experts have an activation of their own, which is a CUDA operator.

- package: vllm
  model_has: [kv_lora_rank]
  env: {VLLM_MLA_DISABLE: "1"}
  shims: [vllm_torch_rope]
  reason: Its kernels for latent attention are left out, so it expands keys and values, as transformers does.

- package: vllm
  model_has: [linear_num_value_heads]
  shims: [vllm_delta_net]
  reason: Its CPU kernels for gated delta nets are left out.

- package: vllm
  subject: miniature
  shims: [vllm_any_float16]
  reason: It refuses float16 for some families, and the interpreter has nothing else.

- package: sglang
  dtypes: [float16, float32]
  env: {TRITON_INTERPRET: "1"}
  shims: [triton_interpreter, sglang_lora_blocks]
  reason: Triton's interpreter has no bfloat16.

- package: sglang
  model_has: *experts
  shims: [sglang_moe_blocks, sglang_moe_lora_call, sglang_moe_align, sglang_moe_lora_align]
  reason: Tokens are routed to the experts by CUDA operators.

- package: sglang
  model_has: [kv_lora_rank, swiglu_limit, linear_num_value_heads]
  skip: true
  reason: SGLang's attention in torch has no latent attention, attention sinks or gated delta nets.
