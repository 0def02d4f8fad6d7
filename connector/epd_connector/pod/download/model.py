"""What is to be fetched, and why that can fail."""

from dataclasses import dataclass

from epd_connector.pod.download import NEEDS_A_PERSON


class Failure(Exception):
    """Its sentence goes into the resource's status."""

    def __init__(self, sentence: str, status: int = NEEDS_A_PERSON) -> None:
        super().__init__(sentence)
        self.status = status


@dataclass(frozen=True)
class Model:
    repository: str
    revision: str
    load_format: str
    quantization: str
    """What follows the colon in `repository:Q4_K_M`, which is how vLLM's GGUF plugin is told which files to load."""
