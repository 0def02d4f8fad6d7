"""This module names the status conditions and their reasons, and has what the steps of a reconcile find.

Each enum is a condition's type, and docs/reference/conditions.md is made from them. A reason stands under the condition
that it says most about, though others repeat it. Its docstring says what it means, and then, in a second paragraph,
what the user can do. The values are public.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

from epd_operator.kube.api import ApiError

_NO_ACCELERATORS = re.compile(
    r"Insufficient \S+/|cannot allocate all claims|exceeded quota: .*requested: \S+/|is gated"
)


class Valid(StrEnum):
    """True when the spec has passed every check."""

    VALID = "Valid"
    """The spec has no error and no warning."""

    WITH_WARNINGS = "ValidWithWarnings"
    """The spec is applied, but may not do what you want.

    Read the warnings in the message."""

    INVALID_SPEC = "InvalidSpec"
    """The spec has an error, and is not applied. The last valid one goes on running, and is still repaired and scaled.

    Fix the fields in the message of `Valid`. `epd validate` lists them too."""


class Ready(StrEnum):
    """True when the latest spec is rolled out, and its pods are ready. A cluster can be serving while it is false.

    An autoscaled pool needs only `minReplicas` ready pods, and a pool that something else scales needs one. When the
    spec is not applied, `Ready` is false with the reason of `Degraded`.
    """

    PODS_READY = "PodsReady"
    """True: every pool and the routers are ready."""

    PODS_NOT_READY = "PodsNotReady"
    """False: pods are starting or being replaced, or a pool waits for its turn. A model can take many minutes to load.

    Wait, unless `Degraded` is true."""

    DOWNLOADING = "Downloading"
    """False: new engines wait for the Job `NAME-download`. Old ones go on serving.

    Wait, unless `Degraded` is true."""

    ROLLOUT_PAUSED = "RolloutPaused"
    """True: the new revision gets the share of requests in `rollout.pauseAtPercent`.

    Remove that field to go on, or apply the old resource to go back."""

    PAUSED = "Paused"
    """Nothing is updated, repaired or scaled. `Ready` is false if the pause holds back a change.

    Remove the annotation `epd.dev/paused`."""

    FALLING_ASLEEP = "FallingAsleep"
    """False: `state` is `Sleeping`, and some engines are still finishing requests or freeing memory."""

    ASLEEP = "Asleep"
    """True: every engine sleeps, and requests get 503.

    Set `state: Running` to serve again."""

    WAKING = "Waking"
    """False: `state` is `Running` again, and some engines are not yet awake."""

    SUSPENDING = "Suspending"
    """False: `state` is `Suspended`, and some pods are still finishing requests.

    Wait. A request that is held for a pool at zero keeps its router until `router.limits.requestTimeout`."""

    SUSPENDED = "Suspended"
    """True: no pod runs. Volumes and keys are kept.

    Set `state: Running` to serve again."""


class Progressing(StrEnum):
    """True while work is under way, and its message says what is awaited.

    It also takes the reasons of `Ready` for a download, a pause or a change of `state`.
    """

    STARTING = "Starting"
    """True: pods are starting, as in a new cluster or a pool that grows."""

    ROLLING_OUT = "RollingOut"
    """True: pods are being replaced, or a new revision is being tested."""

    COMPLETE = "Complete"
    """False: the latest spec is rolled out."""

    BLOCKED = "Blocked"
    """False: the spec cannot be applied, or its rollout has stopped.

    See `Degraded`."""


class Degraded(StrEnum):
    """True when there is a fault. The reason is that of the first fault, and the message lists them all.

    An invalid spec, failing transfers and each reason of `Stalled` count as faults too.
    """

    NO_FAULT = "NoFault"
    """False: nothing is known to be wrong."""

    NAME_TAKEN = "NameTaken"
    """Another object has the name of one that the operator makes, as when clusters are called `a` and `a-decode`.

    Delete it, or rename the cluster. If it is your own Secret `NAME-api-key`, name it in `router.apiKeySecretRef`."""

    CHILD_REFUSED = "ChildRefused"
    """The API server refused an object, as for an admission policy, a bad `podTemplate` or a webhook that is down.

    Change what the message names."""

    KEY_UNUSABLE = "KeyUnusable"
    """The cache key's Secret or its entry is missing, or the key is too short.

    Put a key from `openssl rand -hex 32` in the Secret that the message names."""

    API_KEYS_MISSING = "ApiKeysMissing"
    """The Secret of `router.apiKeySecretRef` or its entry is missing. Routers keep their keys, and no new one starts.

    Make the Secret."""

    TENANT_KEYS_MISSING = "TenantKeysMissing"
    """A tenant's Secret or its entry is missing, so that tenant gets 401. The others are served.

    Make the Secret. No router restarts."""

    CERTIFICATE_MISSING = "CertificateMissing"
    """The Secret of `router.tls` or an entry is missing. Routers keep their certificate, and no new one starts.

    Make the Secret, with `tls.crt` and `tls.key`."""

    PODS_REFUSED = "PodsRefused"
    """Kubernetes does not create the pods, as for a quota, Pod Security or an admission policy.

    Change what the message names, or run its command. A `hostPath`, RDMA and Ascend need more than `restricted`."""

    UNSCHEDULABLE = "Unschedulable"
    """No node has room for a pod, or a queue such as Kueue holds it back.

    Check free accelerators, taints and `ephemeral-storage`. `maxSurge` needs spare accelerators."""

    IMAGE_PULL_FAILED = "ImagePullFailed"
    """A node cannot pull an image.

    Push this project's image, as none is published. A private registry needs `spec.imagePullSecrets`."""

    CONTAINER_REFUSED = "ContainerRefused"
    """The kubelet cannot start a container, or the pod still lacks a volume or its network.

    Make the Secret, ConfigMap or volume that `kubectl describe pod` names. Set `security.fixedUser: false` only on a
    platform that assigns a user."""

    CRASH_LOOP = "CrashLoop"
    """A container keeps exiting. Status 137 can mean that loading took longer than `engine.startupTimeout`.

    Run the `kubectl logs` command in the message. If the message mentions `spec.runtimeImage`, remove that field."""

    OUT_OF_MEMORY = "OutOfMemory"
    """A container was killed for its use of host memory.

    Raise the memory request and limit in its `resources`."""

    EVICTED = "Evicted"
    """The kubelet has lately evicted a pod, because its node ran short of disk or memory.

    Keep the weights on `model.volume`, or raise the pool's requests."""

    MIXED_WEIGHTS = "MixedWeights"
    """A pod has another commit of the model than its peers, as when the branch moved while the first pods started.

    Wait for the operator to replace it. If no other pod can serve meanwhile, add a replica or delete it."""

    NO_FIGURES = "NoFigures"
    """A router does not report its work to the operator, so no pool is scaled down.

    Let the operator reach the routers' port 8000."""

    SLEEP_FAILED = "SleepFailed"
    """An engine did not go to sleep or wake. It is tried again, and gets no request meanwhile.

    Let the operator reach the engines' port 8000, or `epd-tls` with `encryptTransfers`."""


class TransfersVerified(StrEnum):
    """True when embeddings and KV cache have crossed between the pods that run now."""

    VERIFIED = "Verified"
    """True: bytes have crossed each link."""

    NOTHING_TO_TRANSFER = "NothingToTransfer"
    """True: there is only a decode pool."""

    FAILING = "TransfersFailing"
    """False: transfers between two pods keep failing, so work is done twice.

    Look up the cause that the message names in [troubleshooting](../troubleshooting.md#fallbacks-and-recomputation)."""

    PENDING = "Pending"
    """Unknown: a pool has no pod that serves, or the test is under way."""

    UNVERIFIABLE = "Unverifiable"
    """Unknown: the model refuses the routers' test requests.

    Send a real request with media."""

    ROUTER_UNREACHABLE = "RouterUnreachable"
    """Unknown: a router does not answer the operator.

    Let the operator reach the routers' port 8000."""


class Stalled(StrEnum):
    """True when waiting will not help, and absent otherwise. Helm 4 and Flux fail at once on it."""

    DOWNLOAD_FAILED = "DownloadFailed"
    """The Job `NAME-download` failed, as for a gated model, a wrong name or a full volume.

    Fix what the message names. The Job is tried again after 5 minutes, or at once if you delete it."""

    ROLLED_BACK = "RolledBack"
    """The new pods failed, so the last good spec runs in place of the latest.

    Correct or revert the spec. To try it again, give the annotation `epd.dev/retry` a new value."""

    ROLLOUT_HELD = "RolloutHeld"
    """A new pod restarted or failed its test, and there was no rollback. No more old pods stop.

    Read its log, and correct or revert the spec. If the cause has passed, run the command in the message."""

    ROLLOUT_NEEDS_ROOM = "RolloutNeedsRoom"
    """`rollout.pauseAtPercent` needs old and new pods that serve at once, and the pools are too small for that.

    Give each pool of one pod a second replica or `rollout.maxSurge: 1`, or remove the pause."""

    PROGRESS_DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
    """No new pod became ready within `engine.startupTimeout`, the grace period and 10 minutes for the image.

    Read the pod's log. If it is only slow, raise the timeout or add `model.volume`."""

    UPGRADE_NEEDS_ROOM = "UpgradeNeedsRoom"
    """The operator's upgrade would stop the last pod that clients depend on, so the old pods go on serving.

    Give that pool a second replica or, unless it spans nodes, `rollout.maxSurge: 1`. Or accept the downtime, and
    suspend and resume the cluster."""

    RUNTIME_IMAGE_MISMATCH = "RuntimeImageMismatch"
    """`spec.runtimeImage` is of another release than the operator, so no pod is replaced.

    Remove the field. If you have pushed the operator's release under the same tag, name it by digest."""


STALLING: frozenset[str] = frozenset({Valid.INVALID_SPEC, *Stalled})
"""Flux gives up on these at once. The other blockers often pass as the rest of a repository is applied."""


class Condition(NamedTuple):
    """This is a status condition without its type, time and generation."""

    holds: bool | None
    """None if it is not known."""

    reason: str
    message: str


class Fault(NamedTuple):
    """This is one cause of `Degraded`."""

    reason: str
    message: str

    @property
    def wants_accelerators(self) -> bool:
        """Return whether a pod waits for them: on a node, from a DRA driver, in a quota, or in a queue."""
        is_waiting = self.reason in (Degraded.UNSCHEDULABLE, Degraded.PODS_REFUSED)
        return is_waiting and bool(_NO_ACCELERATORS.search(self.message))


class Blocked(Exception):
    """This is raised when the spec cannot be applied until a person acts."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.condition = Condition(False, reason, message)


class Blockers:
    """This collects what blocked one reconcile. Each stops only its own step, so repair and scaling go on."""

    def __init__(self, *, is_patient: bool = True) -> None:
        """Unless it `is_patient`, a refusal that could have passed by itself counts too, as from a dead webhook."""
        self.found: list[Condition] = []
        self._is_patient, self.has_passing_refusal = is_patient, False

    @property
    def stop_updates(self) -> bool:
        """Return whether new pods might lack something. They need no key Secret, since they read the keyring."""
        return any(each.reason != Degraded.KEY_UNUSABLE for each in self.found)

    @property
    def lack_the_key(self) -> bool:
        return any(each.reason == Degraded.KEY_UNUSABLE for each in self.found)

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Catch and keep what blocks the body. A failure that may pass by itself still ends the reconcile."""
        try:
            yield
        except Blocked as blocked:
            self.add(blocked.condition)
        except ApiError as refusal:
            if not refusal.is_lasting:
                self.has_passing_refusal |= refusal.status != HTTPStatus.CONFLICT
                if self._is_patient or refusal.status == HTTPStatus.CONFLICT:
                    raise
            self.add(Condition(False, Degraded.CHILD_REFUSED, str(refusal)))

    def add(self, condition: Condition) -> None:
        if condition not in self.found:
            self.found.append(condition)
