"""Logged runs as objects that read their artifacts on demand."""

from collections.abc import Iterable
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import pandas as pd

from fakedet.config import EXPLAINER_TITLES
from fakedet.explainers.record import ExplanationRecord
from fakedet.tracking import migrations, schema
from fakedet.tracking.artifacts import ArtifactReader, UnreadableArtifactError
from fakedet.tracking.listing import RunRecord, get_dataset_source
from fakedet.utils.errors import FakedetError

ARTIFACTS_MISSING = "files missing"
"""The state of a run that is excluded because an artifact is missing or corrupt."""
_TEST_SOURCE_MARKER = " and test images from "
"""Precedes the resolved `test_data` in a note of data.json."""

type ExplanationKey = tuple[str, str]
"""An image name and an explainer name."""


@dataclass(frozen=True, eq=False)
class StoredRun:
    """The attributes that every run has, whatever its status."""

    id: str
    experiment_id: str
    name: str
    start_time: int = field(default=0, kw_only=True)
    """Milliseconds since the Unix epoch."""
    kind: str
    format_version: str
    settings: dict[str, Any]
    """As logged, so not necessarily valid for this version."""
    params: dict[str, str]
    command: str
    artifacts: ArtifactReader

    @cached_property
    def data_sources(self) -> dict[str, str]:
        """The resolved values of `data` and `test_data`, as far as the run logged them."""
        with suppress(FakedetError):
            if self.kind == "tune":
                source = get_dataset_source(self.id)
                return {"data": source} if source else {}
            description = self.artifacts.read_json(schema.DATA)
            sources: dict[str, str] = {"data": description["source"]}
            for note in description["notes"]:
                if _TEST_SOURCE_MARKER in note:
                    # The note ends with a full stop.
                    sources.setdefault("test_data", note.partition(_TEST_SOURCE_MARKER)[2][:-1])
            return sources
        return {}

    def to_excluded(self, state: str, reason: str) -> ExcludedRun:
        """Return this run as an `ExcludedRun` with `state` and `reason`."""
        values = {attribute.name: getattr(self, attribute.name) for attribute in fields(StoredRun)}
        return ExcludedRun(**values, state=state, reason=reason)


@dataclass(frozen=True, eq=False)
class ExcludedRun(StoredRun):
    """A run whose results cannot be used."""

    state: str
    """A short label, such as "failed" or "interrupted"."""
    reason: str


@dataclass(frozen=True, eq=False)
class LoggedRun(StoredRun):
    """A finished run or study. Its artifacts are read on first access."""

    metrics: dict[str, float]
    warnings: list[str]
    selection: str = ""
    """How a sweep chose this run among its candidates, if one did."""
    explainer_version: int = 0
    """The explainers' metrics are comparable only between runs with the same version."""
    explain_runs: list[LoggedRun] = field(default_factory=list)
    """The nested runs that explained more of its images, the newest first."""

    @classmethod
    def from_record(cls, record: RunRecord) -> Self:
        """Convert `record`, without checking that the run is usable."""
        artifacts = ArtifactReader(record.id, record.artifact_uri)
        tags = migrations.restore_truncated_tags(record.tags, record.params, artifacts.read_text)
        record = replace(record, tags=tags)
        return cls(
            id=record.id,
            experiment_id=record.experiment_id,
            name=record.name,
            start_time=record.start_time,
            kind=record.tags.get(schema.KIND_TAG, ""),
            format_version=record.tags.get(schema.FORMAT_TAG, ""),
            settings=migrations.migrate_settings(record.parse_json_tag(schema.SETTINGS_TAG, {})),
            params=record.params,
            command=record.tags.get(schema.COMMAND_TAG, ""),
            artifacts=artifacts,
            metrics=record.metrics,
            warnings=record.parse_json_tag(schema.WARNINGS_TAG, []),
            selection=record.tags.get(schema.SELECTION_TAG, ""),
            explainer_version=migrations.get_explainer_version(record.tags),
        )

    @cached_property
    def resolved_params(self) -> dict[str, str]:
        """The params that were determined at run time, without their prefix."""
        return {
            name.removeprefix(schema.RESOLVED_PREFIX): value
            for name, value in self.params.items()
            if name.startswith(schema.RESOLVED_PREFIX)
        }

    @property
    def images_digest(self) -> str:
        """The digest of the training and test images."""
        return migrations.get_images_digest(self.resolved_params)

    @property
    def holdout_column(self) -> str:
        """The column whose values the run held out in turn, or "" for a run without holdout."""
        return migrations.get_holdout_column(self.settings)

    @property
    def test_source(self) -> str:
        """The source of the test images."""
        settings = self.settings | self.data_sources
        return settings["test_data"] or settings["data"]

    @cached_property
    def artifact_names(self) -> list[str]:
        """The names of the top-level artifacts."""
        return self.artifacts.list_names()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """One row for each test image."""
        return self.artifacts.read_table(schema.PREDICTIONS).astype({"p_fake": float})

    @cached_property
    def recall_tables(self) -> dict[str, list[dict[str, Any]]]:
        """The recall by generator, and by family and source if the run has those columns."""
        return {
            column: self.artifacts.read_rows(path)
            for column, path in schema.RECALL_TABLES.items()
            if path in self.artifact_names
        }

    @property
    def prompt_template(self) -> str:
        """The prompt as YAML, or "" for a model that takes no prompt."""
        if "prompt" not in self.resolved_params:
            return ""
        return self.artifacts.read_text(schema.TEMPLATE)

    @property
    def explainers(self) -> list[str]:
        """The names of the explainers that this run applied to at least one image."""
        return [name for name in EXPLAINER_TITLES if f"{name}/calls" in self.metrics]

    @cached_property
    def explanations(self) -> dict[ExplanationKey, ExplanationRecord]:
        """The newest record of each explanation, from this run and its `explain_runs`."""
        return {key: run.logged_explanations[key] for key, run in self.explanation_sources.items()}

    @cached_property
    def explanation_sources(self) -> dict[ExplanationKey, LoggedRun]:
        """The newest run that logged each explanation: this run or one of its `explain_runs`."""
        oldest_first = [self, *reversed(self.explain_runs)]
        return {key: run for run in oldest_first for key in run.logged_explanations}

    @cached_property
    def logged_explanations(self) -> dict[ExplanationKey, ExplanationRecord]:
        """The records that this run logged itself."""
        if not self.explainers:
            return {}
        records = {}
        for image_slug in self.artifacts.list_names(schema.EXPLANATIONS):
            for method in self.explainers:
                path = f"{schema.EXPLANATIONS}/{image_slug}/{method}.json"
                with self.artifacts.translate_errors(path):
                    record = ExplanationRecord.from_json(self.artifacts.read_json(path))
                records[record.image, record.method] = record
        return records

    def read_thumbnails(self, image_names: Iterable[str]) -> dict[str, bytes]:
        """Return the JPEG thumbnails of `image_names` by name; none if `log_images` was false."""
        return self.artifacts.read_thumbnails(image_names) if self.settings["log_images"] else {}

    def read_explanation_figure(self, image_name: str, method: str) -> bytes | None:
        """Return the PNG figure of `method` for `image_name`, or None if `log_images` was false."""
        source_run = self.explanation_sources[image_name, method]
        if not self.settings["log_images"]:
            return None
        path = schema.get_explanation_path(image_name, method, "png")
        return source_run.artifacts.read_bytes(path)

    def require_artifacts(self) -> None:
        """Raise `UnreadableArtifactError` if an artifact that this kind of run logs is missing."""
        required = []
        if self.kind == "tune":
            required += [schema.TRIALS, schema.RECOMMENDED]
        elif self.explainers:
            required.append(schema.EXPLANATIONS)
        if self.kind == "run":
            required += [schema.PREDICTIONS, schema.BY_GENERATOR]
            if self.settings["log_images"]:
                required.append(schema.THUMBNAILS)
        if missing := [name for name in required if name not in self.artifact_names]:
            raise UnreadableArtifactError(self.id, f"Missing: {', '.join(missing)}.")


@dataclass
class RunCollection:
    """The runs of a store or of a sweep. Each list is sorted with the newest first.

    Attributes:
        results: The runs that have `test/` metrics.
        studies: The finished studies.
        excluded: The runs that cannot be used.
        candidates: The runs that have only `valid/` metrics.
        selection: For a sweep, how its winners were chosen.
    """

    results: list[LoggedRun] = field(default_factory=list)
    studies: list[LoggedRun] = field(default_factory=list)
    excluded: list[ExcludedRun] = field(default_factory=list)
    candidates: list[LoggedRun] = field(default_factory=list)
    selection: str = ""

    def exclude_unreadable(self, error: UnreadableArtifactError) -> RunCollection:
        """Return a copy in which the run that raised `error` is excluded."""
        explain_runs = [run for result in self.results for run in result.explain_runs]
        all_runs = [*self.results, *self.studies, *self.candidates, *explain_runs]
        (unreadable_run,) = (run for run in all_runs if run.id == error.run_id)

        def remove_unreadable(runs: list[LoggedRun]) -> list[LoggedRun]:
            return [run for run in runs if run is not unreadable_run]

        results = remove_unreadable(self.results)
        for index, run in enumerate(results):
            if unreadable_run in run.explain_runs:
                results[index] = replace(run, explain_runs=remove_unreadable(run.explain_runs))
        excluded = [unreadable_run.to_excluded(ARTIFACTS_MISSING, str(error)), *self.excluded]
        studies, candidates = remove_unreadable(self.studies), remove_unreadable(self.candidates)
        return RunCollection(results, studies, excluded, candidates, self.selection)
