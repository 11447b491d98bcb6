# The rules that cases with images add, in the form of those in interpreted.yaml. None may change a lock.
#   options   the engine is given these, unless the entry chooses an `attention`
- package: vllm
  device: cpu
  model_has: &both_ways [mm_tokens_per_image, use_bidirectional_attention]
  env: {TRITON_INTERPRET: "1"}
  shims: [no_pinned_memory, triton_interpreter, vllm_triton_attention]
  options:
    attention_backend: TRITON_ATTN
    worker_extension_cls: lora_parity_harness.images.vllm_on_cpu.WorkerExtension
  reason: In Gemma an image's tokens attend to each other. Triton's attention can do that, and the CPU's can't.

- package: sglang
  device: cpu
  model_has: *both_ways
  env: {TRITON_INTERPRET: "1"}
  shims: [triton_interpreter]
  options: {attention_backend: triton}
  reason: In Gemma an image's tokens attend to each other. Triton's attention can do that, and torch's own can't.
