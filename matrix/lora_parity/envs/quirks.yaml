# What the packages' own metadata doesn't say.

# What a value of one of the spec's `settings` adds, for each engine.
settings:
  quantization=bitsandbytes: {hf: [bitsandbytes], vllm: [bitsandbytes], sglang: [bitsandbytes]}
  quantization=nf4: {hf: [bitsandbytes]}
  quantization=fp4: {hf: [bitsandbytes]}
  quantization=int8: {hf: [bitsandbytes]}
  quantization=awq: {hf: [gptqmodel]}
  quantization=gptq: {hf: [gptqmodel, optimum]}
  attention=flash_attention: {hf: [flash-attn]}

# Each is built for one CUDA, and their own index gives no upload times.
built_with_torch: [torch, torchvision, torchaudio, torchcodec, triton, pytorch-triton, xformers]

# Over an environment of the user's, these take the releases of the reference's own time, and not those that are there.
training_libraries: [transformers, tokenizers, peft, accelerate, huggingface-hub]

# They compile GPU kernels when they first run.
needs_nvcc: [flashinfer-python, deep-gemm, sgl-deep-gemm]

# The least NVIDIA driver for each major release of CUDA.
drivers: {11: 450, 12: 525, 13: 580}

# These follow transformers closely but set no upper bound on it, so left open they take its date.
dated_by: {peft: transformers, accelerate: transformers}

# transformers states its least torch only in this extra. The extra can't simply be installed: it also
# asks for a newer accelerate than inference needs.
torch_stated_in: {transformers: torch}

# Their sdists need Rust, CUDA or hours. Without this, a Python that they have no wheels for would resolve.
wheels_only: [torch, triton, tokenizers, safetensors, sentencepiece, numpy, vllm, sglang]

# Layers that images share. Whatever matches neither goes into the last one.
layers:
  torch: [torch, triton, "nvidia-*", "cuda-*"]
  engine: [vllm, sglang, "sglang-kernel", "sgl-*", "flashinfer*", xformers, "nvidia-*", "cuda-*"]

# A rule applies where the lock has `package` at one of `versions` (default: all), on `device` (default: any).
#   require, constrain, exclude   change the lock
#   env, shims                    change the runs of the engine whose package it is
#   kernels                       vLLM's CPU kernels are compiled from the sdist
#   model_has                     its env and shims are only for a model whose config sets one of these keys
rules:
  - package: torch
    versions: "<2.3"
    constrain: ["numpy<2"]
    reason: It was built against NumPy 1.

  - package: accelerate
    versions: "<0.21"
    require: ["setuptools<70"]
    reason: It imports pkg_resources without declaring it.

  - package: vllm
    env: {VLLM_NO_USAGE_STATS: "1", VLLM_HOST_IP: 127.0.0.1, VLLM_WORKER_MULTIPROC_METHOD: spawn}
    reason: No usage reports, nothing beyond loopback, and no fork of a process that has threads.

  - package: vllm
    device: cuda
    env: {RAY_USAGE_STATS_ENABLED: "0"}
    reason: Older releases start Ray for several GPUs, and it has usage reports of its own.

  - package: vllm
    device: cpu
    exclude:
      - flashinfer-python
      - flashinfer-cubin
      - tilelang
      - nvidia-cudnn-frontend
      - nvidia-cutlass-dsl
      - quack-kernels
      - tokenspeed-mla
      - humming-kernels
      - fastsafetensors
      - instanttensor
      - pynvvideocodec
    kernels: true
    shims: [vllm_cpu_platform, vllm_avx2_kernels]
    env:
      VLLM_TARGET_DEVICE: cpu
      VLLM_CPU_KVCACHE_SPACE: "1"
      VLLM_CPU_OMP_THREADS_BIND: nobind
      VLLM_ENABLE_V1_MULTIPROCESSING: "0"
      # Even in eager mode it would compile a helper for logprobs, which takes half a minute and Python's headers.
      TORCHDYNAMO_DISABLE: "1"
    reason: The wheel is for CUDA. It runs on a CPU without its GPU-only dependencies and with its AVX2 kernels.

  - package: vllm
    device: cpu
    shims: [vllm_inspect_here]
    reason: It would start a second Python to look at the model's class, which is a third of its start.

  - package: vllm
    versions: "<0.27"
    device: cpu
    shims: [no_pinned_memory]
    reason: It pins host memory even on the CPU.

  - package: vllm
    versions: "==0.32.0"
    device: cpu
    shims: [vllm_slot_mapping]
    reason: Its CPU stand-in for the slot mapping kernel has a stale signature.

  - package: vllm
    versions: ">=0.34"
    device: cpu
    env: {TRITON_INTERPRET: "1"}
    shims: [no_pinned_memory, triton_interpreter]
    reason: >-
      It prepares its inputs and samples with small Triton kernels, also on the CPU. triton-cpu is not on the package
      index, so those run in Triton's interpreter.

  - package: sglang
    env:
      SGLANG_HOST_IP: 127.0.0.1
      HOST_IP: 127.0.0.1
      SGLANG_PYSPY_DUMP_BEFORE_CRASH: "0"
      SGLANG_CUDA_COREDUMP_BEFORE_CRASH: "0"
    reason: Nothing beyond loopback, and no dumps when it crashes.

  - package: sglang
    versions: "<=0.5.2"
    require: ["sglang[srt]"]
    reason: The runtime's dependencies were an extra.

  - package: sglang
    device: cpu
    exclude:
      - cuda-python
      - cuda-tile
      - flash-attn-4
      - flashinfer-python
      - flashinfer-cubin
      - humming-kernels
      - nvidia-cutlass-dsl
      - nvidia-mathdx
      - nvshmem4py-cu13
      - quack-kernels
      - sgl-deep-ep
      - sgl-deep-gemm
      - sgl-deepseek-recipe
      - sgl-fa3
      - sgl-flash-mla
      - sgl-kernel
      - sglang-kernel
      - tilelang
      - tokenspeed-mla
      - tml-renderers
      - torch-memory-saver
    shims: [no_pinned_memory]
    env: {SGLANG_USE_CPU_ENGINE: "1", TORCHDYNAMO_DISABLE: "1"}
    reason: The wheel is for CUDA. It runs on a CPU with torch's own operators and without its GPU-only dependencies.

  - package: sglang
    versions: ">=0.5.16"
    device: cpu
    shims: [sglang_kernel_names]
    reason: It imports CPU kernels that it doesn't call.

  - package: sglang
    versions: ">=0.5.20"
    device: cpu
    model_has: [video_token_id]
    env: {SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE: lora_parity_harness.images.sglang_on_cpu}
    reason: It needs its processors for Qwen's models even for text, and can't import them without its CPU kernels.
