"""Reviews the files that a command is given, and says what is wrong in them, line by line."""

import errno
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

from epd_operator.api.cluster import KIND, EPDCluster
from epd_operator.api.field_error import FieldError, Severity, warning
from epd_operator.cli.terminal import BAD_CALL, BAD_RESOURCE, fail, say
from epd_operator.documents import Document, Source, read_source
from epd_operator.validation.validate import validate


@dataclass
class Inputs:
    clusters: list[EPDCluster] = field(default_factory=list)

    others: list[dict[str, Any]] = field(default_factory=list)
    """Objects of other kinds."""


def load(files: Sequence[str], *, announce: bool = False) -> Inputs:
    """Reports on everything in the files, then exits if any of it is wrong."""
    loader, files = _Loader(announce), list(dict.fromkeys(files))
    for file in files:
        loader.add(file)
    if loader.status:
        raise typer.Exit(loader.status)
    if not loader.inputs.clusters:
        fail(BAD_RESOURCE, f"no {KIND} in {', '.join(map(name_of, files))}")
    return loader.inputs


def name_of(file: str) -> str:
    return "<stdin>" if file == "-" else file


class _Loader:
    def __init__(self, announce: bool) -> None:
        self.inputs, self.status, self._announce = Inputs(), 0, announce
        self._seen: dict[tuple[str, str], tuple[str, int]] = {}

    def add(self, file: str) -> None:
        try:
            source = _read(file)
        except OSError as error:
            say(f"error: cannot read {name_of(file)}: {error.strerror}")
            self.status = BAD_CALL
            return
        self._report(source, "", source.errors)
        for document in source.documents:
            if document.is_cluster:
                self._review(source, document)
            else:
                self._report(source, document.metadata("name"), document.flaws)
                self.inputs.others.append(document.body)

    def _review(self, source: Source, document: Document) -> None:
        name, result = document.metadata("name"), validate(document.body)
        errors = list(document.flaws)
        warnings: list[FieldError] = []
        flawed = {(flaw.line, flaw.path) for flaw in document.flaws}
        for problem in (*self._clash(source, document), *result.errors, *result.warnings):
            finding = document.locate(problem)
            if (finding.line, finding.path) not in flawed:
                (warnings if problem.severity is Severity.WARNING else errors).append(finding)
        self._report(source, name, errors, warnings)
        if result.cluster and not errors:
            self.inputs.clusters.append(result.cluster)
            if self._announce:
                say(f"{source.name}: {name}: valid", err=False)

    def _clash(self, source: Source, document: Document) -> list[FieldError]:
        """Across files it is only a risk, since they may be alternatives, or meant for different clusters."""
        key = document.metadata("namespace"), document.metadata("name")
        earlier, self._seen[key] = self._seen.get(key), (source.name, document.line)
        if not earlier or not document.metadata("name"):
            return []
        file, line = earlier
        message = f"is also the name of the {KIND} at {file}:{line}, which this one would replace; rename one"
        return [(FieldError if file == source.name else warning)("metadata.name", message)]

    def _report(
        self, source: Source, name: str, errors: Sequence[FieldError], warnings: Sequence[FieldError] = ()
    ) -> None:
        for level, findings in ("error", errors), ("warning", warnings):
            for error in sorted(findings, key=lambda finding: finding.line):
                say(
                    ": ".join(
                        filter(None, (level, f"{source.name}:{error.line}", name[:63], error.path, error.message))
                    )
                )
        if errors:
            self.status = max(self.status, BAD_RESOURCE)


def _read(file: str) -> Source:
    if file != "-":
        with Path(file).open("rb") as stream:
            return read_source(file, stream)
    if sys.stdin is None:
        raise OSError(errno.EBADF, "it is closed")
    return read_source(name_of(file), sys.stdin.buffer)
