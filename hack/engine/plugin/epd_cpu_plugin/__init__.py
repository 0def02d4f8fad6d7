"""Part of the test rig. It patches vLLM 0.35.0's internals and must never reach a production image."""


def platform():
    return "epd_cpu_plugin.cpu.Platform"
