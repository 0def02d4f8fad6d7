"""This times single kernels on a card, in milliseconds.

A kernel takes a fixed time, plus a smooth maximum of its times to move its bytes and to do its arithmetic.
"""

from dataclasses import dataclass
from math import sqrt

from epd_simulator.estimates.blocks import Experts, Matrix
from epd_simulator.estimates.cards import Card
from epd_simulator.estimates.precision import Precision

_CLOCK = 2.0
"""In GHz. The fitted microseconds are for this clock."""
_LONG_PRODUCT = 0.5
"""A product that takes this long is slowed by half of `Efficiency.throttling`."""


@dataclass(frozen=True)
class Kernels:
    """These are the kernels of one rank."""

    card: Card
    tensor: int
    plain: Precision
    """The format of the activations."""

    def fixed(self, microseconds: float) -> float:
        """Return a kernel's fixed time, which is a number of cycles."""
        return microseconds / 1000 * _CLOCK / self.card.clock

    def move(self, size: float, share: float) -> float:
        """Return the time to move some bytes at a share of the memory's bandwidth."""
        return size / (self.card.bandwidth * 1e6 * share)

    def compute(self, flops: float, share: float) -> float:
        """Return the time for arithmetic on activations at a share of the peak rate."""
        return flops / (self.card.teraflops[self.plain.math] * 1e9 * share)

    def elementwise(self, numbers: float) -> float:
        """Return the time of a kernel that only reads and writes so many activations."""
        fitted = self.card.efficiency
        return self.fixed(fitted.kernel_us) + self.move(numbers * self.plain.bits / 8, fitted.memory)

    def products(self, tokens: float, matrices: list[Matrix], precision: Precision) -> float:
        time = 0.0
        for inputs, outputs in matrices:
            weights = inputs * outputs
            time += self._product(weights, tokens * (inputs + outputs), 2 * tokens * weights, precision)
            if self._narrows(precision):
                time += self.elementwise(1.5 * tokens * inputs)
                time += precision.block_scaled * self.fixed(self.card.efficiency.block_scaled_us)
        return time

    def experts(self, tokens: float, block: Experts, hidden: int, precision: Precision) -> float:
        """Return the time of the routed experts. A step reads only those that one of its tokens chose."""
        fitted, weights, pairs = self.card.efficiency, block.expert_weights(hidden, self.tensor), tokens * block.chosen
        idle = (1 + (tokens - 1) * block.chosen / block.count / fitted.evenness) ** -fitted.evenness
        read = block.count - (block.count - block.chosen) * idle
        # Each pair of a token and an expert is gathered, passes both matrices and the activation, and is summed.
        activations = pairs * (3 * (block.latent or hidden) + 6 * block.expert.width / self.tensor)
        share = fitted.narrow_experts if self._narrows(precision) else fitted.experts
        rows = pairs + read * fitted.padding
        products = self._product(read * weights, 0, 2 * rows * weights / share, precision)
        return self.fixed(fitted.experts_us) + products + self.elementwise(activations)

    def all_reduce(self, numbers: float) -> float:
        if self.tensor == 1:
            return 0.0
        fitted = self.card.efficiency
        share = fitted.link_2 if self.tensor == 2 else fitted.link_4 if self.tensor <= 4 else fitted.link_8
        sending = numbers * self.plain.bits / 8 / (self.card.link * 1e6 * share)
        return self.fixed(fitted.link_us) * sqrt(self.tensor / 2) + sending

    def _narrows(self, precision: Precision) -> bool:
        """Say whether the card multiplies in the weights' own format, for which it must quantize the activations."""
        return precision.math != self.plain.math and precision.math in self.card.teraflops

    def _product(self, weights: float, activations: float, flops: float, precision: Precision) -> float:
        fitted = self.card.efficiency
        reading = self.move((weights * precision.bits + activations * self.plain.bits) / 8, fitted.memory)
        if self._narrows(precision):
            share = fitted.block_scaled if precision.block_scaled else fitted.narrow
            computing = flops / (self.card.teraflops[precision.math] * 1e9 * share)
        else:
            computing = self.compute(flops, fitted.matrix)
            if precision != self.plain:
                computing /= fitted.unpacking
        computing *= 1 + fitted.throttling * computing / (computing + _LONG_PRODUCT)
        both: float = (reading**fitted.overlap + computing**fitted.overlap) ** (1 / fitted.overlap)
        return self.fixed(fitted.kernel_us) + both
