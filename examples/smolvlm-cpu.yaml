# Encoder, prefill and decode for a small model, on CPUs. `make demo` runs this file. It needs about 11 GiB of memory.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata:
  name: smolvlm
spec:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: float32 # without AVX-512, four times as fast as bfloat16
    maxModelLen: 2048
  engine:
    accelerator: cpu
    args:
      - --enforce-eager
      - --max-num-seqs=4
      - --kv-cache-memory-bytes=268435456
      # One tile an image. With the model's default, a request takes half a minute.
      - '--mm-processor-kwargs={"do_image_splitting":false,"size":{"longest_edge":512}}'
  encoder: {replicas: 1}
  prefill: {replicas: 1}
  decode: {replicas: 1}
  router: {replicas: 1, split: always} # the default, auto, would serve a lone request on one engine
