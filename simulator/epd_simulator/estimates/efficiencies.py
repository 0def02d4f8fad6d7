"""How near vLLM's kernels come to a data sheet. `python -m benchmarks.step_times.fit` prints these constants."""

from typing import NamedTuple


class Efficiency(NamedTuple):
    """These hold for every model on one generation of cards. The defaults are where the fit starts.

    They are fitted together, so one share may pass 1 where another constant makes up for it.
    """

    memory: float = 0.85
    """The share of the memory's bandwidth at which weights and activations move."""
    cache: float = 0.85
    """The same for the KV cache."""
    matrix: float = 0.8
    """The share of the peak rate that a 16-bit matrix product reaches."""
    narrow: float = 0.75
    """The same for 8 and 4 bits."""
    block_scaled: float = 0.65
    """The same for 8 bits with a scale for each block."""
    experts: float = 0.7
    narrow_experts: float = 0.6
    """These are the experts' rates in 16 and in fewer bits, as shares of that of a single matrix."""
    unpacking: float = 0.7
    """The share of the rate that is left if weights must be widened before they are multiplied."""
    attention: float = 0.6
    tower_attention: float = 0.5
    """These two are shares of the peak rate."""
    link_2: float = 0.5
    link_4: float = 0.4
    link_8: float = 0.3
    """These are the shares of the link's bandwidth that an all-reduce reaches over up to 2, 4 and more ranks."""
    throttling: float = 0.2
    """How much slower a long matrix product runs than a short one."""
    overlap: float = 3.0
    """A kernel takes this norm of its times to read and to compute. 1 is their sum, and a large one their maximum."""
    evenness: float = 1.5
    """The shape of the gamma distribution of the experts' popularity. A large one makes them all alike."""
    padding: float = 8.0
    """The unused rows in an expert's last tile."""
    scan_passes: float = 3.0
    """How often a recurrence moves its inputs through memory."""
    kernel_us: float = 3.0
    attention_us: float = 15.0
    latent_us: float = 50.0
    experts_us: float = 15.0
    link_us: float = 6.0
    """These are the fixed microseconds at 2 GHz of any kernel, attention, MLA, the experts and an all-reduce."""
    block_scaled_us: float = 3.0
    """What a scale for each block adds to a matrix product."""


HOPPER = Efficiency(
    memory=0.837,
    cache=0.93,
    matrix=0.976,
    narrow=0.907,
    block_scaled=0.753,
    experts=0.966,
    narrow_experts=0.423,
    unpacking=0.721,
    attention=0.615,
    tower_attention=0.457,
    link_2=0.389,
    link_4=0.325,
    link_8=0.349,
    throttling=0.174,
    overlap=1.66,
    evenness=1.69,
    padding=36.2,
    scan_passes=11.3,
    kernel_us=2.38,
    attention_us=17.1,
    latent_us=30.2,
    experts_us=36.7,
    link_us=3.39,
    block_scaled_us=7.0,
)
BLACKWELL = Efficiency(
    memory=0.858,
    cache=0.997,
    matrix=0.894,
    narrow=0.887,
    block_scaled=0.687,
    experts=0.66,
    narrow_experts=0.232,
    unpacking=0.506,
    attention=0.864,
    tower_attention=0.397,
    link_2=0.266,
    link_4=0.25,
    link_8=0.3,
    throttling=0.191,
    overlap=1.01,
    evenness=1.48,
    padding=14.0,
    scan_passes=5.95,
    kernel_us=2.9,
    attention_us=12.8,
    latent_us=19.0,
    experts_us=22.2,
    link_us=7.51,
    block_scaled_us=7.69,
)
ADA = Efficiency(
    memory=0.814,
    cache=0.744,
    matrix=0.748,
    narrow=0.709,
    block_scaled=0.585,
    experts=0.981,
    narrow_experts=1.47,
    unpacking=0.98,
    attention=0.587,
    tower_attention=0.471,
    link_2=0.551,
    link_4=0.079,
    link_8=0.0371,
    throttling=0.21,
    overlap=2.57,
    evenness=1.58,
    padding=9.78,
    scan_passes=2.79,
    kernel_us=2.3,
    attention_us=23.2,
    latent_us=26.2,
    experts_us=15.1,
    link_us=3.9,
    block_scaled_us=292.0,
)
