# Every default, under each topology.
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: e-p-d}
spec: {model: {name: Qwen/Qwen2.5-VL-7B-Instruct}, encoder: {}, prefill: {}, decode: {}}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: e-pd}
spec: {model: {name: Qwen/Qwen2.5-VL-7B-Instruct}, encoder: {}, decode: {}}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: p-d}
spec: {model: {name: Qwen/Qwen2.5-VL-7B-Instruct}, prefill: {}, decode: {}}
---
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata: {name: pd}
spec: {model: {name: Qwen/Qwen2.5-VL-7B-Instruct}, decode: {}}
