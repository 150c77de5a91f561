"""Reading sweep and settings files, and expanding a grid into the config of each run."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from fakedet.config import Role, RunConfig, SweepConfig
from fakedet.data.images import normalise_separators
from fakedet.evaluation.configuration import (
    format_model_label,
    format_run_name,
    map_paths,
    resolve_config,
)
from fakedet.models.registry import get_unsupported_settings, parse_model_spec
from fakedet.prompts import load_prompt
from fakedet.sweeps.python_objects import PythonObjects
from fakedet.utils.console import truncate_middle
from fakedet.utils.errors import FakedetError
from fakedet.utils.resources import resolve_experiment_file
from fakedet.utils.text_files import WINDOWS_PATH_HINT, read_yaml

CANDIDATE_SETTINGS = (RunConfig.get_setting_names(Role.OUTPUTS) | {"shots"}) - {
    "model",
    "holdout",
    "shuffle_labels",
}
"""What a user can choose for a model. Other settings, such as `degrade`, define another test."""
GRID_OPTIONS = ("select_on", "one_at_a_time")
"""The options of `SweepConfig` that a sweep file can set."""

_MAX_RUN_COUNT = 10_000
_MAX_SWEEP_NAME_LENGTH = 200
_MAX_VALUE_LABEL_LENGTH = 40
_FREE_TEXT_SETTINGS = ("system", "prefill")
_FILE_RELATIVE_SETTINGS = ("data", "test_data", "prompt", "settings")
"""The settings whose values may be paths relative to the YAML file that contains them."""


@dataclass(frozen=True)
class SweepGrid:
    """The runs of a sweep."""

    name: str
    axes: dict[str, list[Any]]
    """The values of each setting that was given."""
    configs: list[RunConfig]
    """One for each distinct combination. Those of the same model are consecutive."""
    expected_test_counts: dict[str, int] | None
    """The number of test images by label that the sweep file expects."""
    select_on: str
    """The split on which each model's candidates are ranked: "test" or "valid"."""
    objects: PythonObjects

    def format_run_name(self, config: RunConfig, omitted_names: Collection[str] = ()) -> str:
        """Return a name with the model and shots of `config`, and the settings that vary.

        The settings in `omitted_names` are left out.
        """
        varied_names = self._get_varied_names(config, omitted_names)
        return format_run_name(self._abbreviate_values(config, varied_names), varied_names)

    def format_model_name(self, config: RunConfig) -> str:
        """Return a name for the runs that differ from `config` only in shots and seed."""
        varied_names = self._get_varied_names(config, ("model", "shots", "seed"))
        config = self._abbreviate_values(config, varied_names)
        parts = [config.name] if config.name else []
        if not config.name or "model" in self._get_varied_names(config, ()):
            parts.append(format_model_label(config.model))
        return ", ".join([*parts, *(f"{name}={getattr(config, name)}" for name in varied_names)])

    def _get_varied_names(self, config: RunConfig, omitted_names: Collection[str]) -> list[str]:
        ignored_names = {"name", *omitted_names}
        if _has_name_for_each_model(self.axes):
            ignored_names.add("model")
        return [
            name
            for name, values in self.axes.items()
            if len(values) > 1 and name in config.model_fields_set - ignored_names
        ]

    def _abbreviate_values(self, config: RunConfig, names: Iterable[str]) -> RunConfig:
        """Return `config` with a short, distinct label for each path or long text among `names`."""
        labels: dict[str, Any] = {}
        for name in {*_FREE_TEXT_SETTINGS, "hint", *_FILE_RELATIVE_SETTINGS}.intersection(names):
            values = [str(value).strip() for value in self.axes[name]]
            texts = [Path(value).name if _is_existing_path(value) else value for value in values]
            texts = [truncate_middle(text, _MAX_VALUE_LABEL_LENGTH) for text in texts]
            with suppress(ValueError):  # The value is None, or the model's default.
                index = values.index(getattr(config, name))
                is_distinct = texts.count(texts[index]) == 1
                labels[name] = texts[index] if is_distinct else f"{texts[index]} ({index + 1})"
        return replace(config, **labels)


def load_grid(
    file: str | Path | None, overrides: Mapping[str, Any], settings_file: Path | None = None
) -> SweepGrid:
    """Build the grid of a sweep. Any value may be a list.

    Args:
        file: A YAML sweep file, which may include a settings file with the key `settings`.
        overrides: Settings and `GRID_OPTIONS`, which take precedence over both files. A model may
            be any object that `fakedet.evaluate` takes, and data may be a DataFrame.
        settings_file: A YAML settings file, which takes precedence over `file`.

    Raises:
        FakedetError: A file or any combination of settings is invalid, or the grid is too large.
    """
    settings = read_settings_file(file, "sweep file") if file else {}
    sweep_name = str(settings.pop("name", Path(file).stem if file else ""))
    expected_test_counts = _parse_test_counts(settings.pop("expected_test_images", None))
    if included_file := settings.pop("settings", None):
        if not isinstance(included_file, str):
            raise FakedetError(f"In {file}, settings must be the name of one YAML file.")
        settings = read_settings_file(included_file, "settings file") | settings
    if settings_file:
        settings |= read_settings_file(settings_file, "settings file")
    settings |= overrides
    options = SweepConfig.parse(
        {name: settings.pop(name) for name in GRID_OPTIONS if name in settings}
    )
    if options.select_on == "valid" and "evaluate_on" in settings:
        raise FakedetError("select_on=valid chooses the split of each run. Remove evaluate_on.")

    objects = PythonObjects()
    axes = {
        name: [objects.register_value(name, value) for value in parse_axis_values(name, values)]
        for name, values in settings.items()
    }
    subgrids = _split_axes(axes, options.one_at_a_time)
    run_count = sum(prod(map(len, subgrid.values())) for subgrid in subgrids)
    if run_count > _MAX_RUN_COUNT:
        raise FakedetError(
            f"The sweep has {run_count:,} runs; the limit is {_MAX_RUN_COUNT:,}. Split it."
        )
    # The model varies slowest, so that its weights load once. Shots vary fastest, so that each run
    # extends the prompt prefix of the previous one.
    axis_names = sorted(axes, key=lambda name: (name != "model", name == "shots"))
    ordered_axes = {name: axes[name] for name in axis_names}
    return SweepGrid(
        name=sweep_name or _format_sweep_name(ordered_axes),
        axes=axes,
        configs=list(
            dict.fromkeys(_expand_axes(ordered_axes, objects.models, options.one_at_a_time))
        ),
        expected_test_counts=expected_test_counts,
        select_on=options.select_on,
        objects=objects,
    )


def read_settings_file(file: str | Path, description: str) -> dict[str, Any]:
    """Read a YAML file of settings, without those that have no value.

    Args:
        file: The path of the file. A relative path in it is resolved against the file's directory,
            if it exists there.
        description: What error messages call the file, such as "sweep file".
    """
    path = resolve_experiment_file(file)

    def resolve_path(value: str) -> str:
        if any(character < " " for character in value):
            raise FakedetError(
                f"The {description} {path} has the path {value!r}. {WINDOWS_PATH_HINT}"
            )
        candidate = path.parent / normalise_separators(value)
        return str(candidate) if _is_existing_path(candidate) else value

    content = read_yaml(path, description)
    settings = {name: value for name, value in content.items() if value is not None}
    return map_paths(settings, resolve_path, _FILE_RELATIVE_SETTINGS)


def parse_axis_values(name: str, value: Any) -> list[Any]:
    """Return the values of the setting `name`: `value` is a collection, a comma list or one value.

    A system prompt, a prefill, or a path that exists, is not split at its commas.
    """
    if isinstance(value, str) and "," in value and name not in _FREE_TEXT_SETTINGS:
        is_path = name in _FILE_RELATIVE_SETTINGS and _is_existing_path(value)
        if not is_path:
            value = [part.strip() for part in value.split(",") if part.strip()]
    is_table = getattr(value, "ndim", 1) != 1
    is_collection = isinstance(value, Iterable) and not (
        is_table or isinstance(value, str | Mapping)
    )
    values = list(value) if is_collection else [value]
    if not values:
        raise FakedetError(f"'{name}' has no values. List at least one, or omit it.")
    return values


def _expand_axes(
    axes: Mapping[str, list[Any]], model_objects: Mapping[str, object], one_at_a_time: bool
) -> Iterator[RunConfig]:
    """Yield the config of each combination, with only the values that its model can take."""
    models = axes.get("model", [RunConfig.model_fields["model"].default])
    for index, model in enumerate(map(str, models)):
        model_object = model_objects.get(model)
        model_axes = {**axes, "model": [model]}
        if _has_name_for_each_model(axes):
            model_axes["name"] = [axes["name"][index]]
        if "prompt" in axes:
            model_axes["prompt"] = _select_prompts(model, axes["prompt"])
        is_instance = model_object is not None and not isinstance(model_object, type)
        if len(models) > 1 and (is_instance or parse_model_spec(model).is_saved):
            model_axes["shots"] = []  # It is already fitted, so the shots are for the others.
        model_axes = {name: values for name, values in model_axes.items() if values}
        for subgrid in _split_axes(model_axes, one_at_a_time):
            for combination in product(*subgrid.values()):
                settings = dict(zip(subgrid, combination, strict=True))
                yield resolve_config(settings, model=model_object)


def _split_axes(axes: dict[str, list[Any]], one_at_a_time: bool) -> list[dict[str, list[Any]]]:
    """Return the full-factorial grids that together make up the sweep over `axes`.

    With `one_at_a_time`, these are the baseline, which has the first value of each of
    `CANDIDATE_SETTINGS`, and a grid for the other values of each such setting.
    """
    names = [name for name in axes if one_at_a_time and name in CANDIDATE_SETTINGS]
    baseline = axes | {name: axes[name][:1] for name in names}
    return [baseline, *(baseline | {name: axes[name][1:]} for name in names)]


def _select_prompts(model: str, prompts: list[Any]) -> list[Any]:
    """Return the `prompts` that suit `model`: questions for a chat model, else pairs of labels."""
    # If the model or a prompt is invalid, the error is raised later with its context.
    with suppress(FakedetError, OSError):
        if not parse_model_spec(model).is_python:
            is_chat = "system" not in get_unsupported_settings(model)
            return [
                prompt
                for prompt in prompts
                if prompt is None or bool(load_prompt(prompt).question) == is_chat
            ]
    return prompts


def _has_name_for_each_model(axes: Mapping[str, list[Any]]) -> bool:
    return len(axes.get("name", ())) == len(axes.get("model", ())) > 1


def _format_sweep_name(axes: Mapping[str, list[Any]]) -> str:
    words = ["sweep"]
    for name, values in axes.items():
        if name in ("model", "data") or len(values) > 1:
            to_label = format_model_label if name == "model" else str
            words.append(f"{name}={','.join(to_label(str(value)) for value in values)}")
    return " ".join(words)[:_MAX_SWEEP_NAME_LENGTH]


def _parse_test_counts(value: Any) -> dict[str, int] | None:
    if value is None:
        return None
    has_both_labels = isinstance(value, dict) and set(value) == {"real", "fake"}
    if not (has_both_labels and all(str(count).isdecimal() for count in value.values())):
        raise FakedetError("Write expected_test_images like this: {real: 113, fake: 116}.")
    return {label: int(count) for label, count in value.items()}


def _is_existing_path(path: str | Path) -> bool:
    try:
        return Path(path).expanduser().exists()
    except OSError, RuntimeError:  # The name is too long, or ~user is unknown.
        return False
