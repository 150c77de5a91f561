"""From the user's settings to a `RunConfig`, and from settings back to a command line."""

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import Any

from fakedet.config import BUILT_IN_DATASETS, ModelConfig, RunConfig
from fakedet.models.registry import get_unsupported_settings, parse_model_spec
from fakedet.prompts import TEMPLATES, load_prompt
from fakedet.serving.default_versions import DEFAULT_VERSIONS, LATEST_VERSION, pin_references
from fakedet.utils.errors import FakedetError
from fakedet.utils.redaction import abbreviate_home

PATH_SETTINGS = ("data", "test_data", "prompt", "space", "settings", "model", "hint")
"""The settings whose value may be, or for `model` may contain, a file system path."""
_RUN_NAME_SETTINGS = (
    "shuffle_labels",
    "degrade",
    "normalise",
    "examples",
    "holdout",
    "evaluate_on",
)
"""They change what a run measures, so a default name includes those that are not at the default."""


def resolve_config(
    values: Mapping[str, Any], explicit_names: Collection[str] = (), model: object | None = None
) -> RunConfig:
    """Validate settings, and fill in the model's defaults for those that are missing.

    Args:
        values: Settings by name, from options, keywords or a settings file.
        explicit_names: The names that the user gave directly. A setting that does not apply to
            the model is an error if it is among these, and is otherwise dropped.
        model: The model, if it is a Python object and not only the name in `values`.

    Raises:
        FakedetError: If a setting is invalid, or is explicit and does not apply to the model.
    """
    values = pin_default_detector(values)
    # The model's defaults apply first, since settings are valid only in combination with them.
    model_values = {"model": values["model"]} if "model" in values else {}
    spec = parse_model_spec(ModelConfig.parse(model_values).model)
    requested_config = RunConfig.parse({**spec.defaults, **values})
    unsupported_names = _find_unsupported_settings(requested_config, model)
    rejected_names = [
        name
        for name in explicit_names
        if name in unsupported_names and getattr(requested_config, name) is not None
    ]
    if rejected_names:
        raise FakedetError(
            f"{requested_config.model} takes no {' or '.join(rejected_names)}. Remove the setting."
        )

    supported_values = {
        name: value for name, value in values.items() if name not in unsupported_names
    }
    config = RunConfig.parse({**spec.defaults, **supported_values})
    if spec.name == "scores":
        # A sweep's `shots` and `explain` are for its other models, so the baseline runs once.
        inherited_names = {"shots", "explain"}.difference(explicit_names)
        config = config.model_copy(update=dict.fromkeys(inherited_names, 0))
    if config.shots in (0, "all"):
        config = replace(config, examples="random")  # There are no examples to select.
    if config.prompt:
        load_prompt(config.prompt)  # Fails early if the template is missing or invalid.
    if config.shuffle_labels and not config.shots:
        raise FakedetError("shuffle_labels needs examples to shuffle. Set shots to 1 or more.")
    return config


def pin_default_detector(
    settings: Mapping[str, Any], version: str = LATEST_VERSION
) -> dict[str, Any]:
    """Return `settings` with `version` in place of `default` in their `model` and `hint`."""
    pinned = dict(settings)
    if isinstance(hint := settings.get("hint"), str):
        pinned["hint"] = pin_references(hint, version)
    if isinstance(model := settings.get("model"), str):
        with suppress(FakedetError):  # It is reported when the settings are validated.
            if (spec := parse_model_spec(model.strip())).is_saved:
                references = pin_references(spec.reference, version)
                pinned["model"] = model.replace(spec.reference, references)
    return pinned


def restrict_to_table_scores(config: RunConfig, is_explanation: bool) -> RunConfig:
    """Return `config` for a model that looks up scores, and so cannot score any other pixels.

    Args:
        config: The settings of the run. The default of `explain` becomes 0.
        is_explanation: Whether the caller asks only for explanations.

    Raises:
        FakedetError: If `config` alters pixels, has examples or asks for explanations.
    """
    has_explicit_explain = config.explain and "explain" in config.model_fields_set
    is_set = {
        "shots": config.shots,
        "normalise": config.normalise,
        "degrade": config.degrade != "none",
        "explain": is_explanation or has_explicit_explain,
    }
    if names := [name for name in is_set if is_set[name]]:
        raise FakedetError(
            f"{config.model} takes no {' or '.join(names)}: a table has scores only for the files "
            "as they are. Remove the setting, or wrap the model in a fakedet.Detector."
        )
    return replace(config, explain=0)


def _find_unsupported_settings(config: RunConfig, model: object | None) -> set[str]:
    if model is not None and not isinstance(model, type):
        # The model is already built. Only a function is still to be wrapped in a batched detector.
        return ModelConfig.get_inapplicable_settings(["batched"] if callable(model) else [])
    # Resolving the model's class can be slow, and is needless without a model-specific setting.
    if ModelConfig.get_inapplicable_settings([]) & config.model_fields_set:
        # A model that cannot be resolved fails when it is built, so that a sweep can continue.
        with suppress(Exception):
            return get_unsupported_settings(config.model if model is None else model)
    return set()


def map_paths(
    settings: Mapping[str, Any],
    resolve_path: Callable[[str], str],
    names: Collection[str] = PATH_SETTINGS,
) -> dict[str, Any]:
    """Return a copy of `settings` with `resolve_path` applied to each path in them.

    Args:
        settings: Settings by name. A list, as in a sweep file, is mapped element by element.
        resolve_path: Receives each value that may be a path, apart from the names of built-in
            data sets and templates. It must return a value that is not a path, such as a
            repository id, unchanged.
        names: The settings to map.
    """

    def map_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [map_value(name, element) for element in value]
        if not isinstance(value, str):
            return value
        if name == "model":
            return _map_model_path(value, resolve_path)
        is_default_detector = name == "hint" and pin_references(value) in DEFAULT_VERSIONS
        if value in BUILT_IN_DATASETS or value in TEMPLATES or is_default_detector:
            return value
        return resolve_path(value)

    return {
        name: map_value(name, value) if name in names else value for name, value in settings.items()
    }


def _map_model_path(model: str, resolve_path: Callable[[str], str]) -> str:
    try:
        spec = parse_model_spec(model)
    except FakedetError:  # It is reported when the settings are validated.
        return model
    if not spec.path:
        return model
    resolved_path = resolve_path(spec.path)
    return model if resolved_path == spec.path else str(spec.with_path(resolved_path))


def format_run_name(config: RunConfig, varied_names: Iterable[str] = ()) -> str:
    """Return the name of a run, such as "siglip, 2 shots, degrade=jpeg:75".

    Args:
        config: The settings of the run. Its `name` replaces the default name.
        varied_names: The settings in which the runs of a sweep differ. The name includes each of
            them that applies to this run.
    """
    shown_names = [
        name for name in varied_names if name in config.model_fields_set and name != "name"
    ]
    if not config.name:
        changed_settings = config.model_dump(exclude_defaults=True)
        protocol_names = [name for name in _RUN_NAME_SETTINGS if name in changed_settings]
        shown_names = ["model", "shots", *protocol_names, *shown_names]
    parts = [_format_name_part(config, name) for name in dict.fromkeys(shown_names)]
    return ", ".join(filter(None, [config.name, *parts]))


def _format_name_part(config: RunConfig, name: str) -> str:
    if name == "model":
        return format_model_label(config.model)
    if name == "shots":
        return "1 shot" if config.shots == 1 else f"{config.shots} shots"
    if name == "shuffle_labels":
        return "shuffled labels" if config.shuffle_labels else ""
    return f"{name}={getattr(config, name)}"


def format_model_label(model: str) -> str:
    """Return the setting `model` with a local path reduced to its last component.

    The label is therefore the same whether the path is typed as relative or as absolute.
    """

    def get_file_name(path: str) -> str:
        expanded_path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser can raise
        return Path(expanded_path).resolve().name if os.path.exists(expanded_path) else path  # noqa: PTH110

    return _map_model_path(model, get_file_name)


def format_command(settings: Mapping[str, Any], command: str = "run", **overrides: Any) -> str:
    """Return the `fakedet <command>` line for `settings` and `overrides`, valid in any directory.

    Its options are those of `get_command_settings`.
    """
    arguments = ["fakedet", command]
    for name, value in get_command_settings(settings, **overrides).items():
        flag, text = "--" + name.replace("_", "-"), str(value)
        # A separate argument that starts with a hyphen would be read as an option.
        arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(arguments)


def get_command_settings(settings: Mapping[str, Any], **overrides: Any) -> dict[str, Any]:
    """Return the `settings` that differ from the model's defaults, with absolute paths.

    `model`, `shots` and all `overrides` are included even where they equal the default.
    """
    # The defaults are not validated, since they need not form a valid config on their own.
    defaults = {name: field.default for name, field in RunConfig.model_fields.items()}
    defaults |= parse_model_spec(settings["model"]).defaults
    required_names = {"model", "shots", *overrides}
    command_settings = {
        name: value
        for name, value in {**settings, **overrides}.items()
        if name in required_names or value != defaults.get(name)
    }
    return map_paths(command_settings, _make_absolute)


def _make_absolute(path: str) -> str:
    """Return an existing `path` as absolute, from `~` if possible: fakedet expands it in quotes."""
    absolute_path = Path(path).expanduser().absolute()
    return abbreviate_home(str(absolute_path)) if os.path.exists(absolute_path) else path  # noqa: PTH110
