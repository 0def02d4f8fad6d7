"""This package is the download Job's program.

huggingface_hub is imported late: the operator reads these constants without it, and as PID 1 this program would
lose a SIGTERM that came during the import.
"""

from dataclasses import dataclass

MAY_PASS = 1
NEEDS_A_PERSON = 3


class Failure(Exception):
    """A download has failed. The sentence goes into the resource's status, and the status is the exit status."""

    def __init__(self, sentence: str, status: int = NEEDS_A_PERSON) -> None:
        super().__init__(sentence)
        self.status = status


@dataclass(frozen=True)
class Model:
    """This names the model to fetch, and says how vLLM will load it."""

    repository: str
    revision: str
    load_format: str
    quantization: str
    """What follows the colon in `repository:Q4_K_M`, which is how vLLM's GGUF plugin is told which files to load."""
