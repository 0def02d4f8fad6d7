# vLLM's own connectors, engines that span nodes, a draft model, and the other accelerators.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: mooncake-nixl}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct, revision: main}
  encoder: {}
  prefill: {parallelism: {pipeline: 2}}
  decode: {parallelism: {data: 2}}
  encoderCache:
    connector: mooncake
    mooncake: {protocol: tcp, bufferDevice: cuda, storeConfigMapName: mooncake-store}
    crossEncoderCache: {enabled: true}
  kvCache: {connector: nixl}
  security: {networkPolicy: {enabled: false}}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: two-nodes}
spec:
  model: {name: Qwen/Qwen3-VL-235B-A22B-Instruct}
  engine:
    args: [--speculative-config, '{"method": "eagle3", "model": "example/draft", "num_speculative_tokens": 2}']
  prefill: {parallelism: {tensor: 2, nodes: 2}}
  decode: {parallelism: {tensor: 2, nodes: 2}}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: ascend}
spec:
  model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
  engine: {accelerator: ascend, image: "registry.example/vllm-ascend:v0.35.0"}
  encoder: {}
  decode: {}
  encoderCache: {connector: mooncake}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: cpu}
spec:
  model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: float32}
  engine: {accelerator: cpu}
  decode: {}
  kvCache: {offload: {ssd: {size: 1Gi}}}
  state: Suspended
