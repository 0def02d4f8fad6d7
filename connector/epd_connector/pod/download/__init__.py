"""This package is the download Job's program. This module words each failure as one sentence that says what to do.

huggingface_hub is imported late: the operator reads these constants without it, and as PID 1 this program would
lose a SIGTERM that came during the import.
"""

import contextlib
import errno
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

MAY_PASS = 1
NEEDS_A_PERSON = 3
TOKEN_FIELD = "spec.model.tokenSecretRef"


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


def explain(error: BaseException, model: Model) -> Failure:
    """Return the failure for an error. It never quotes one, which may hold a token, a password or a signed URL."""
    causes = list(_causes(error))
    for cause in causes:
        if failure := cause if isinstance(cause, Failure) else _of_volume(cause, model) or _of_hub(cause, model):
            return failure
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return Failure(f"The certificate of {_hub_host()} is not trusted; set SSL_CERT_FILE in spec.engine.env.")
    return Failure(
        f"{model.repository} could not be fetched from {_hub_host()} ({type(causes[-1]).__name__}); "
        "if that lasts, check the pod's network, and HTTPS_PROXY and HF_ENDPOINT in spec.engine.env.",
        MAY_PASS,
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _hub_host() -> str:
    from huggingface_hub import constants

    with contextlib.suppress(ValueError):
        address = urlsplit(constants.ENDPOINT)
        if address.hostname and "@" not in address.path + address.query + address.fragment:
            return address.hostname
    return "the hub"


def _of_volume(error: BaseException, model: Model) -> Failure | None:
    from_xet = re.search(r"\(os error (\d+)\)", str(error))  # its Rust code gives the number only in the text
    number = int(from_xet[1]) if from_xet else getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"The volume has no room for {model.repository}; enlarge spec.model.volume or free some of it.")
    if number == errno.EROFS:
        return Failure(f"The volume is read-only and lacks {model.repository}; make spec.model.volume writable.")
    # A firewall gives these too, but with no file's name.
    if number in (errno.EACCES, errno.EPERM) and (from_xet or getattr(error, "filename", None)):
        user = f"UID {os.geteuid()} or group {os.getegid()}"
        return Failure(f"The volume's permissions keep {model.repository} out; let {user} write to spec.model.volume.")
    return None


def _of_hub(error: BaseException, model: Model) -> Failure | None:
    from huggingface_hub import errors

    name = model.repository
    if isinstance(error, errors.HFValidationError):
        return Failure("The model is neither a folder nor a name such as owner/model; correct spec.model.name.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Failure(f"HF_HUB_OFFLINE is set and spec.model.volume lacks all or part of {name}; unset it, or add it.")
    if isinstance(error, errors.RevisionNotFoundError):
        return Failure(f"{name} has no revision {model.revision}; correct spec.model.revision.")
    if isinstance(error, errors.DisabledRepoError):
        return Failure(f"The hub has disabled {name}; choose another spec.model.name.")
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    status = error.response.status_code
    # From the file store behind the hub, these mean only that a signed URL has expired.
    if status in (401, 403, 404) and error.response.url.host == _hub_host():
        return _refusal(error, status, name)
    hint = (
        f"wait, or raise the limit with a token in {TOKEN_FIELD}" if status == 429 else "if that lasts, check the hub"
    )
    return Failure(f"{_hub_host()} answered HTTP {status} for {name}; {hint}.", MAY_PASS)


def _refusal(error: BaseException, status: int, name: str) -> Failure:
    from huggingface_hub import errors, get_token

    if get_token() and status == 401:
        return Failure(f"The hub does not accept the token for {name}; put a valid one in the Secret in {TOKEN_FIELD}.")
    token = f"check that the token in {TOKEN_FIELD} may read it" if get_token() else f"name a token in {TOKEN_FIELD}"
    if isinstance(error, errors.GatedRepoError):
        return Failure(f"{name} is gated; ask for access on its page at {_hub_host()}, and {token}.")
    if status == 403:
        return Failure(f"{_hub_host()} forbids access to {name} (HTTP 403); check spec.model.name, or {token}.")
    return Failure(f"{name} does not exist at {_hub_host()} or is private; correct spec.model.name, or {token}.")
