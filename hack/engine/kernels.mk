# Builds vLLM's AVX2 CPU kernels for the official wheel. Upstream's CMake wants gcc >= 12.3 and clones oneDNN.
# Run it in a folder that has vLLM's csrc, and links named torch and python-headers: make cannot quote a path.

# VLLM_STANDALONE_CPU_MRV2 adds the ops of the Triton-free model runner.
FLAGS := -std=gnu++20 -O2 -DNDEBUG -w -fPIC -fopenmp -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED \
         -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 -Icsrc \
         -isystem torch/include -isystem torch/include/torch/csrc/api/include -isystem python-headers
UNITS := torch_bindings cpu_attn fla cpu_fused_moe utils spec_decode_utils cpu_isa mamba_cpu sampling_kernels \
         fp8_quant activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu block_table input_batch
VPATH := csrc/cpu:csrc/cpu/sgl-kernels

_C_AVX2.abi3.so: $(UNITS:=.o)
	g++ -shared -fopenmp -o $@ $^ -Ltorch/lib -ltorch -ltorch_cpu -lc10 -Wl,-rpath,'$$ORIGIN/../torch/lib'

pch.h.gch:
	echo '#include <torch/all.h>' >pch.h
	g++ $(FLAGS) -mavx2 -x c++-header pch.h -o $@

# Without -mavx2 the bindings leave out the oneDNN ops, so vLLM uses torch's linear.
torch_bindings.o: torch_bindings.cpp
	g++ $(FLAGS) -O0 -c $< -o $@

%.o: %.cpp pch.h.gch
	g++ $(FLAGS) -mavx2 -include pch.h -c $< -o $@
