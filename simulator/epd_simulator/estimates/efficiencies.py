"""How near vLLM's kernels come to a data sheet. `python -m benchmarks.step_times.fit` prints these constants."""

from typing import NamedTuple


class Efficiency(NamedTuple):
    """These hold for every model on one generation of cards. The defaults are where the fit starts."""

    memory: float = 0.85
    """The share of the memory's bandwidth at which weights and activations move."""
    cache: float = 0.85
    """The same for the KV cache."""
    matrix: float = 0.7
    """The share of the peak rate that a 16-bit matrix product reaches."""
    narrow: float = 0.65
    """The same for 8 and 4 bits."""
    block_scaled: float = 0.55
    """The same for 8 bits with a scale for each block."""
    experts: float = 0.7
    """The experts' rate, as a share of that of a single matrix."""
    unpacking: float = 0.7
    """The share of the bandwidth and the rate that is left if weights must be widened before they are multiplied."""
    attention: float = 0.6
    tower_attention: float = 0.5
    """These two are shares of the peak rate."""
    link: float = 0.5
    """The share of the link's bandwidth that an all-reduce of two ranks reaches."""
    link_growth: float = 0.3
    """An all-reduce's time for each byte grows with this power of the ranks."""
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


HOPPER = Efficiency()
BLACKWELL = Efficiency()
ADA = Efficiency()
