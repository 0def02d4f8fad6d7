"""Gives every engine of a run the commit that the model's branch or tag stands for as the run begins."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from epd_operator.local import console
from epd_operator.local.image import command_line
from epd_operator.local.plan import Container, Pod
from epd_operator.local.process import running
from epd_operator.local.reaper import Janitor
from epd_operator.plan.revision import REVISION_VARIABLE, is_commit
from epd_operator.render.commits import model_ref_of

_PATIENCE = 120


async def at_one_commit(pods: list[Pod], report: Path, janitor: Janitor) -> list[Pod]:
    """Returns the pods as they were if no commit is found, since vLLM may have other ways to the model."""
    engines = [each for pod in pods for each in pod.containers if REVISION_VARIABLE in each.environment]
    ref = next(filter(None, (model_ref_of({"metadata": pod.metadata}) for pod in pods)), None)
    if not (ref and engines):
        return pods
    if engines[-1].environment.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        return pods  # every engine then takes the commit that the hub's cache has
    model, _, revision = ref.partition("@")
    options = [f"--revision={revision}", "--load-format=dummy", f"--report={report}"]
    download = replace(engines[-1], argv=command_line("python3", ["-m", "epd_connector.pod.download", model, *options]))
    commit = None
    async with running(download, partial(console.output, "download"), janitor) as process:
        with suppress(TimeoutError, FileNotFoundError):
            await asyncio.wait_for(process.wait(), _PATIENCE)
            commit = await asyncio.to_thread(report.read_text, "utf-8")
    if not is_commit(commit):
        console.progress(f"found no commit of {ref}, so each engine looks for itself")
        return pods
    console.progress(f"engines load commit {commit} of {ref}")

    def pinned(container: Container) -> Container:
        argv = [f"--revision={commit}" if arg == f"--revision={revision}" else arg for arg in container.argv]
        return replace(container, argv=argv) if container in engines else container

    return [replace(pod, containers=list(map(pinned, pod.containers))) for pod in pods]
