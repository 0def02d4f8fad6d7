"""Rules about the paths that an engine reads and writes. Its root is read-only, and a stock image holds no model."""

import posixpath
from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.pod_layout import PATHS, container_in
from epd_operator.plan.pod_outline import mounted_volumes, outline
from epd_operator.plan.revision import is_true
from epd_operator.plan.topology import disks_of
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of

_CACHE_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def _is_on_a_volume(spec: Spec, role: Role, path: str) -> bool:
    return any(f"{posixpath.normpath(path)}/".startswith(f"{folder}/") for folder in mounted_volumes(spec, role))


def the_model_is_within_reach(spec: Spec) -> Iterator[FieldError]:
    name = spec.model.name
    for role in spec.pools if spec.engine.has_stock_image else ():
        offline = variables(spec, role).get("HF_HUB_OFFLINE")
        has_storage = mounted_volumes(spec, role).keys() - {PATHS[each] for each in ("connector", "home", "tmp", "shm")}
        has_storage -= {disk.mount for disk in disks_of(spec, role)}
        if name.startswith(("/", ".")) and not _is_on_a_volume(spec, role, name):
            yield warning(
                "spec.model.name",
                "is on none of the pods' volumes, so only epd run can find it; "
                f"add spec.model.volume, which is mounted at {PATHS['models']}",
            )
        elif spec.model.is_on_hub and offline and is_true(offline.value) and not has_storage:
            yield warning(offline.path, "forbids downloads, but no volume can hold the model; add spec.model.volume")


def cache_folders_are_writable(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        security = container_in(outline(spec, role), "vllm").get("securityContext", {})
        if security.get("readOnlyRootFilesystem") is False:
            continue
        folders = [*map(variables(spec, role).get, _CACHE_FOLDERS), flags_of(spec, role).last("--download-dir")]
        for folder in filter(None, folders):
            if folder.value.startswith("/") and not _is_on_a_volume(spec, role, folder.value):
                yield warning(
                    folder.path,
                    f"{folder.value} is on the pod's read-only root; use a folder on a volume, such as "
                    f"{PATHS['models']} with spec.model.volume",
                )


CHECKS = (the_model_is_within_reach, cache_folders_are_writable)
