# The rules that cases with images add, in the form of those in interpreted.yaml. None may change a lock.
#   options   the engine is given these, unless the entry sets them
#   too_old   its runs are skipped, with the rule's reason
- package: vllm
  versions: "<0.10.2"
  too_old: true
  reason: This tool gives images to vLLM from 0.10.2 on, where its server says which ids it makes of a chat.

- package: sglang
  versions: "<0.5.20"
  too_old: true
  reason: This tool gives images to SGLang from 0.5.20 on, where its server says which ids it makes of a chat.

- package: vllm
  device: cpu
  options: {skip_mm_profiling: true}
  reason: Its start-up trial would encode the largest image or video that the model takes.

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

- package: sglang
  device: cpu
  env: {SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE: lora_parity_harness.images.sglang_on_cpu}
  reason: Without its CPU kernels, it can't import its processors for Qwen's models.

- package: sglang
  device: cpu
  model_has: [vision_feature_select_strategy]
  env: {SGLANG_DISABLED_MODEL_ARCHS: "", PYTORCH_JIT: "0"}
  reason: For LLaVA it imports every model of its own and of transformers, and TorchScript can't compile a shim.
