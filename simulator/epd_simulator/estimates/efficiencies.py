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
    """The share of the bandwidth and the rate that is left if weights must be widened before they are multiplied."""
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
    scan_passes: float = 3.0
    """How often a recurrence moves its inputs through memory."""
    kernel_us: float = 3.0
    attention_us: float = 15.0
    latent_us: float = 50.0
    experts_us: float = 15.0
    link_us: float = 6.0
    """These are the microseconds that any kernel, attention, MLA, the experts and an all-reduce take at least."""
    block_scaled_us: float = 3.0
    """What a scale for each block adds to a matrix product."""


HOPPER = Efficiency(
    memory=0.829,
    cache=0.933,
    matrix=1.01,
    narrow=0.946,
    block_scaled=0.785,
    experts=0.893,
    narrow_experts=0.366,
    unpacking=0.772,
    attention=0.621,
    tower_attention=0.46,
    link_2=0.389,
    link_4=0.329,
    link_8=0.352,
    throttling=0.199,
    overlap=1.48,
    evenness=1.93,
    scan_passes=11.0,
    kernel_us=2.24,
    attention_us=17.1,
    latent_us=34.6,
    experts_us=38.8,
    link_us=3.58,
    block_scaled_us=7.61,
)
BLACKWELL = Efficiency(
    memory=0.851,
    cache=0.99,
    matrix=0.895,
    narrow=0.885,
    block_scaled=0.691,
    experts=0.592,
    narrow_experts=0.217,
    unpacking=0.608,
    attention=0.95,
    tower_attention=0.397,
    link_2=0.266,
    link_4=0.256,
    link_8=0.301,
    throttling=0.196,
    overlap=0.996,
    evenness=1.79,
    scan_passes=5.42,
    kernel_us=2.93,
    attention_us=12.0,
    latent_us=23.6,
    experts_us=25.6,
    link_us=7.73,
    block_scaled_us=8.33,
)
ADA = Efficiency(
    memory=0.815,
    cache=0.751,
    matrix=0.732,
    narrow=0.693,
    block_scaled=0.652,
    experts=1.18,
    narrow_experts=1.35,
    unpacking=0.835,
    attention=0.549,
    tower_attention=0.464,
    link_2=0.559,
    link_4=0.0774,
    link_8=0.0353,
    throttling=0.201,
    overlap=2.91,
    evenness=1.56,
    scan_passes=2.82,
    kernel_us=1.82,
    attention_us=17.8,
    latent_us=33.7,
    experts_us=11.2,
    link_us=3.79,
    block_scaled_us=282.0,
)
