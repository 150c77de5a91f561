"""Reading runs of formats 1 and 2, which were written up to commits 326ab72 and 7fa6d89.

Stored runs are never rewritten. Each function accepts what any format logged, and returns what the
current format would have logged.
"""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import pandas as pd
import yaml
from pydantic import TypeAdapter
from pydantic_core import from_json

from fakedet.config import RunConfig, TuneConfig
from fakedet.evaluation.configuration import pin_default_detector
from fakedet.models.registry import parse_model_spec
from fakedet.serving.default_versions import DEFAULT_VERSIONS
from fakedet.tracking import schema
from fakedet.utils.errors import FakedetError

_FORMAT_1 = "1"
_FORMATS_WITH_TRUNCATED_TAGS = ("1", "2")
_MAX_PARAM_LENGTH = 6000
_PROJECT_TAG = "mlflow.project.entryPoint"


class _Run(Protocol):
    """The attributes of `reader.LoggedRun` that `get_test_digests` reads."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def resolved_params(self) -> Mapping[str, str]: ...


def get_images_digest(resolved_params: Mapping[str, str]) -> str:
    """Return the digest of all images from `resolved_params`. Format 1 calls it `data_digest`."""
    return resolved_params.get("images_digest", resolved_params["data_digest"])


def get_holdout_column(settings: Mapping[str, Any]) -> str:
    """Return the `holdout` column of `settings`, or "" for none. Format 1 lacks that setting."""
    column = settings.get("holdout", "none")
    return "" if column == "none" else column


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return logged `settings` with the version that `default` meant before runs logged one."""
    return pin_default_detector(settings, DEFAULT_VERSIONS[0])


def get_test_digests[R: _Run](runs: Sequence[R]) -> dict[R, str]:
    """Return the digest of the test set of each of `runs`.

    Format 1 logs none. Such a run gets the test digest of a newer run on the same images, so that
    the two are compared, or else the digest of all its images.
    """
    test_digests_by_images = {
        get_images_digest(run.resolved_params): run.resolved_params["test_digest"]
        for run in runs
        if "test_digest" in run.resolved_params and not get_holdout_column(run.settings)
    }
    test_digests = {}
    for run in runs:
        images_digest = get_images_digest(run.resolved_params)
        fallback = test_digests_by_images.get(images_digest, images_digest)
        test_digests[run] = run.resolved_params.get("test_digest", fallback)
    return test_digests


def get_sample_digest(predictions: pd.DataFrame, image_name: str) -> str | None:
    """Return the content digest of `image_name` in `predictions`. Format 1 logs none."""
    if "digest" not in predictions:
        return None
    return predictions.set_index("image")["digest"][image_name]


@cache
def get_inapplicable_settings(model: str) -> frozenset[str]:
    """Return the settings that do not apply to `model`. Format 1 logged them for every model.

    The result is empty for a model whose traits are known only after loading it, such as `hf:`.
    """
    try:
        traits = parse_model_spec(model).traits
    except FakedetError:  # A model that this version does not have.
        return frozenset()
    return frozenset(RunConfig.get_inapplicable_settings(traits)) if traits else frozenset()


def is_repeatable(format_version: str, command: str) -> bool:
    """Return whether a run that logged `command` in `format_version` can be rebuilt from settings.

    An empty command means that the model or data existed only in memory, except in format 1, which
    had no Python API and did not always log a command.
    """
    return bool(command) or format_version == _FORMAT_1


def recover_settings(
    command: str, settings: Mapping[str, Any], params: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings of a run that logged no `fakedet` command.

    Args:
        command: Empty, or `mlflow run . -P name=value ...`, which works only in the checkout.
        settings: The logged settings. If they are empty, those in `command` are used.
        params: The logged params, which include the settings of a study's search.

    Raises:
        ValueError: `command` is not valid shell syntax.
    """
    if not settings:
        settings = dict(word.split("=", 1) for word in shlex.split(command) if "=" in word)
    tune_settings = {
        name: value for name, value in params.items() if name in TuneConfig.model_fields
    }
    return dict(settings) | tune_settings


def get_explainer_version(tags: Mapping[str, str]) -> int:
    """Return the explainers' version from a run's `tags`. Formats 1 and 2 log none, and get 0."""
    version = tags.get(schema.EXPLAINER_VERSION_TAG, "")
    return int(version) if version.isdecimal() else 0


def is_truncated(format_version: str, tag_value: str) -> bool:
    """Return whether MLflow truncated `tag_value`, which a run logged in `format_version`."""
    is_at_limit = len(tag_value) == schema.MAX_TAG_LENGTH
    return is_at_limit and format_version in _FORMATS_WITH_TRUNCATED_TAGS


def restore_truncated_tags(
    tags: Mapping[str, str], params: Mapping[str, str], read_text: Callable[[str], str]
) -> dict[str, str]:
    """Return `tags` with valid JSON in place of settings or warnings that MLflow truncated.

    Args:
        tags: The tags of a run.
        params: Its params, which hold the settings as text, each with its own length limit.
        read_text: Returns the run's artifact at a path.
    """
    restored_tags = dict(tags)
    for name in (schema.SETTINGS_TAG, schema.WARNINGS_TAG):
        if not is_truncated(tags.get(schema.FORMAT_TAG, ""), tags.get(name, "")):
            continue
        with suppress(ValueError):
            value = from_json(tags[name], allow_partial="trailing-strings")
            if name == schema.SETTINGS_TAG and isinstance(value, dict):
                value = _restore_settings(value, params, _PROJECT_TAG in tags, read_text)
            restored_tags[name] = json.dumps(value)
    return restored_tags


def _restore_settings(
    partial_settings: dict[str, Any],
    params: Mapping[str, str],
    is_shell_quoted: bool,
    read_text: Callable[[str], str],
) -> dict[str, Any]:
    *complete_names, last_name = partial_settings  # The last value may be incomplete.
    settings: dict[str, Any] = {}
    for name, field in RunConfig.model_fields.items():
        if name in complete_names:
            settings[name] = partial_settings[name]
        elif name not in params:
            if field.default is None:  # None was not logged as a param.
                settings[name] = None
        elif name == last_name and len(params[name]) == _MAX_PARAM_LENGTH:
            settings[name] = partial_settings[name]
        else:
            settings[name] = _parse_param(params[name], field.annotation, is_shell_quoted)
    if len(params.get("system", "")) == _MAX_PARAM_LENGTH:
        with suppress(FakedetError, yaml.YAMLError, KeyError, TypeError):
            settings["system"] = yaml.safe_load(read_text(schema.TEMPLATE))["system"]
    return settings


def _parse_param(text: str, annotation: Any, is_shell_quoted: bool) -> Any:
    with suppress(ValueError):
        if is_shell_quoted and text.startswith("'"):
            (text,) = shlex.split(text)
        return TypeAdapter(annotation).validate_python(text)
    return text
