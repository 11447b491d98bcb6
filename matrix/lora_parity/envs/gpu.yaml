# The rules for a GPU that change no lock, in the form of those in quirks.yaml.
#   capability   the least compute capability that it runs on
#   one_adapter  each adapter gets an engine of its own
#   plugin       a package that the lock must have, for the value in `setting`
- package: vllm
  capability: "7.0"
  reason: vLLM has no kernels for older GPUs.

- package: vllm
  versions: "<0.4"
  shims: [vllm_loopback]
  reason: It finds its own address by a route to the internet, and has no variable for that.

- package: vllm
  versions: ">0.27.1"
  setting: quantization=bitsandbytes
  plugin: vllm-bnb-plugin
  reason: After 0.27.1, vLLM has no bitsandbytes of its own.

- package: sglang
  capability: "7.5"
  reason: SGLang has no kernels for older GPUs.

- package: sglang
  versions: "<0.4.9.post3"
  one_adapter: true
  reason: It takes adapters only as it starts, and one that it can't load ends it. Up to 0.4.6 at least, all must have
    one rank and one scale.
