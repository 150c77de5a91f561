"""The names that the `model` setting accepts, and construction of a detector from one."""

import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fakedet.config import ModelConfig, Trait
from fakedet.data.schema import Example
from fakedet.models.base import Detector, Setup
from fakedet.models.checkpoint import Checkpoint
from fakedet.models.introspection import get_user_classes, import_detector_class, serialise_code
from fakedet.prompts import load_prompt
from fakedet.utils.errors import FakedetError, suggest_name

_LOCAL: tuple[Trait, ...] = ("local", "batched")
_LOCAL_CHAT: tuple[Trait, ...] = (*_LOCAL, "prompted", "chat")
_REMOTE: tuple[Trait, ...] = ("prompted", "chat", "remote")
_CONTRASTIVE = "local.contrastive:ContrastiveDetector"
_GENERATIVE = "local.generative:GenerativeDetector"
_LORA = "lora.detector:LoraDetector"
# For models that take seconds per image on a CPU.
_SLOW_MODEL_DEFAULTS = {"lime_samples": 128}
# For paid calls, and for models that take a minute per image on a CPU. With the sample's test
# images, one explained image then fits a free key's daily quota.
_EXPENSIVE_MODEL_DEFAULTS = {"lime_samples": 56, "occlusion_window": "150x150"}
_PREFIX_BY_REFERENCE_PATTERN = {
    r".*\.py:\w+": "python",
    r".*\.(csv|tsv|jsonl?|xlsx|parquet)": "scores",
    r".*/.*": "hf",
    r"gemini-.+": "gemini",
    r"(gpt-|o\d).*": "openai",
}
"""References that users give without their prefix."""
_SAVED_REFERENCE = re.compile(r"([0-9a-f]{32}|default(-v\d+)?)(\+.*)?|(runs|models):/.*")


@dataclass(frozen=True)
class RegistryEntry:
    """A kind of model.

    Attributes:
        requirements: What the model needs, as `fakedet models` prints it.
        traits: The capabilities that decide which settings apply.
        class_path: `module:Class` within this package. Empty if the reference decides the class.
        trained_class_path: The class for `shots=all`, if that is another one.
        default_reference: The repository or id that the bare name stands for.
        reference_syntax: What may follow the name and a colon. Empty if nothing may.
        parameter_count: The approximate size of a local model.
        api_key_variables: Environment variables, one of which a remote model needs.
        defaults: Settings whose defaults differ for this model.
    """

    requirements: str
    traits: tuple[Trait, ...] = ()
    class_path: str = ""
    trained_class_path: str = ""
    default_reference: str = ""
    reference_syntax: str = ""
    parameter_count: int = 0
    api_key_variables: tuple[str, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)


MODEL_REGISTRY = {
    "siglip": RegistryEntry(
        requirements="0.8 GB download",
        traits=(*_LOCAL, "prompted"),
        class_path=_CONTRASTIVE,
        default_reference="google/siglip-base-patch16-224",
        parameter_count=203 * 10**6,
    ),
    "clip": RegistryEntry(
        requirements="0.6 GB download",
        traits=(*_LOCAL, "prompted"),
        class_path=_CONTRASTIVE,
        default_reference="openai/clip-vit-base-patch32",
        parameter_count=151 * 10**6,
    ),
    "smolvlm": RegistryEntry(
        requirements="0.5 GB download",
        traits=(*_LOCAL_CHAT, "tiles"),
        class_path=_GENERATIVE,
        trained_class_path=_LORA,
        default_reference="HuggingFaceTB/SmolVLM-256M-Instruct",
        parameter_count=256 * 10**6,
        defaults=_SLOW_MODEL_DEFAULTS,
    ),
    "llava": RegistryEntry(
        requirements="15 GB download, 24 GB GPU",
        traits=_LOCAL_CHAT,
        class_path=_GENERATIVE,
        trained_class_path=_LORA,
        default_reference="llava-hf/llava-v1.6-mistral-7b-hf",
        parameter_count=7570 * 10**6,
        defaults=_EXPENSIVE_MODEL_DEFAULTS,
    ),
    "moondream": RegistryEntry(
        requirements="4 GB download",
        traits=("local", "prompted", "chat"),
        class_path="local.moondream:MoondreamDetector",
        # The commit of the tag 2025-06-21. The repository holds code, and a tag can be moved.
        default_reference="vikhyatk/moondream2@9a7d4024050840e001defacec2b00727e89149e6",
        parameter_count=1930 * 10**6,
        defaults=_EXPENSIVE_MODEL_DEFAULTS,
    ),
    "probe": RegistryEntry(
        requirements="shots of 1 or more",
        traits=_LOCAL,
        class_path="probe.detector:ProbeDetector",
        default_reference="google/siglip-base-patch16-224",
        reference_syntax="<repo>",
        parameter_count=93 * 10**6,
    ),
    "general": RegistryEntry(
        requirements="3.5 GB download, shots of 1 or more",
        traits=_LOCAL,
        class_path="probe.general:GeneralDetector",
        default_reference="google/siglip2-large-patch16-256",
        reference_syntax="<repo>",
        parameter_count=303 * 10**6,
        defaults=_SLOW_MODEL_DEFAULTS,
    ),
    "commfor": RegistryEntry(
        requirements="83 MB download",
        traits=_LOCAL,
        class_path="local.commfor:CommforDetector",
        default_reference="OwensLab/commfor-model-384@6076002bf0d9dd37537f965ee2f06f826c333b61",
        reference_syntax="<repo>",
        parameter_count=22 * 10**6,
    ),
    "gemini": RegistryEntry(
        requirements="an API key",
        traits=_REMOTE,
        class_path="remote.gemini:GeminiDetector",
        default_reference="gemini-3.5-flash-lite",
        reference_syntax="<id>",
        api_key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        defaults=_EXPENSIVE_MODEL_DEFAULTS,
    ),
    "openai": RegistryEntry(
        requirements="base_url, or an API key",
        traits=(*_REMOTE, "openai"),
        class_path="remote.openai_compatible:OpenAIDetector",
        reference_syntax="<id>",
        api_key_variables=("OPENAI_API_KEY", "OPENAI_BASE_URL"),
        defaults=_EXPENSIVE_MODEL_DEFAULTS,
    ),
    "openai-decisions": RegistryEntry(
        requirements="an API key",
        traits=(*_REMOTE, "openai"),
        class_path="remote.decisions:OpenAIDecisionDetector",
        default_reference="gpt-6-luna",
        reference_syntax="<id>",
        api_key_variables=("OPENAI_API_KEY", "OPENAI_BASE_URL"),
        defaults=_EXPENSIVE_MODEL_DEFAULTS,
    ),
    "hf": RegistryEntry(
        requirements="a contrastive, chat or classifier model",
        reference_syntax="<repo or directory>",
    ),
    "python": RegistryEntry(
        requirements="a subclass of fakedet.Detector",
        reference_syntax="<file or module>:<class>",
    ),
    "scores": RegistryEntry(
        requirements="a table of scores made elsewhere",
        class_path="scores:ScoresDetector",
        reference_syntax="<file>",
    ),
    "saved": RegistryEntry(
        requirements="an earlier run",
        traits=(*_LOCAL, "remote"),
        reference_syntax="<run id, URI or directory>",
    ),
}
_CLASSIFIER_ENTRY = RegistryEntry(
    requirements="",
    traits=(*_LOCAL, "classifier"),
    class_path="local.classifier:ClassifierDetector",
)


@dataclass(frozen=True)
class ModelSpec:
    """A parsed `model` setting.

    Attributes:
        name: A key of `MODEL_REGISTRY`.
        reference: What follows the name and a colon, or else the name's default.
        text: The setting as it was given.
    """

    name: str
    reference: str
    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def entry(self) -> RegistryEntry:
        return MODEL_REGISTRY[self.name]

    @property
    def traits(self) -> tuple[Trait, ...]:
        """Empty for `hf:` and `python:` models, whose traits depend on their files."""
        return self.entry.traits

    @property
    def defaults(self) -> Mapping[str, object]:
        return self.entry.defaults

    @property
    def is_remote(self) -> bool:
        return bool(self.entry.api_key_variables)

    @property
    def is_saved(self) -> bool:
        return self.name == "saved"

    @property
    def is_python(self) -> bool:
        return self.name == "python"

    @property
    def is_ensemble(self) -> bool:
        return self.is_saved and "+" in self.reference

    @property
    def location(self) -> str:
        """The reference without the class name of a `python:` model."""
        return self.reference.rpartition(":")[0] if self.is_python else self.reference

    @property
    def class_name(self) -> str:
        """The class of a `python:` model. Empty for any other model."""
        return self.reference.rpartition(":")[2] if self.is_python else ""

    @property
    def path(self) -> str | None:
        """The part of the reference that may be a local path, or None if no part may."""
        if self.is_python:
            return self.location if self.location.endswith(".py") else None
        if self.is_remote or self.reference == self.entry.default_reference:
            return None
        if self.is_saved and _SAVED_REFERENCE.fullmatch(self.reference):
            return None
        return self.reference

    def with_path(self, path: str) -> ModelSpec:
        """Return the same model with `path` as its location."""
        if path == self.location:
            return self
        reference = f"{path}:{self.class_name}" if self.is_python else path
        return ModelSpec(self.name, reference, f"{self.name}:{reference}")


def parse_model_spec(text: str) -> ModelSpec:
    """Parse the `model` setting `text`, without importing or downloading any model."""
    qualified_text = f"saved:{text}" if _SAVED_REFERENCE.fullmatch(text) else text
    name, colon, reference = (part.strip() for part in qualified_text.partition(":"))
    name = name.lower()
    if name not in MODEL_REGISTRY:
        raise FakedetError(f"There is no model '{text}'. {_suggest_model(text, name)}")
    entry = MODEL_REGISTRY[name]
    if colon and not entry.reference_syntax:
        raise FakedetError(f"'{name}' takes no ':'. For another checkpoint, use hf:{reference}.")
    if not (reference or entry.default_reference):
        raise FakedetError(f"'{text}' is incomplete. Write {name}:{entry.reference_syntax}.")
    return ModelSpec(name, reference or entry.default_reference, text)


def get_detector_class(model: str, is_trained: bool = False) -> type[Detector]:
    """Import and return the class of the `model` setting; with `is_trained`, that for shots=all."""
    spec = parse_model_spec(model)
    if spec.is_python:
        if not spec.location:
            raise FakedetError(f"Name the class too, as in python:{spec.reference}:MyDetector.")
        return import_detector_class(spec.location, spec.class_name)
    entry = _resolve_entry(spec)
    class_path = (is_trained and entry.trained_class_path) or entry.class_path
    module_name, _, class_name = class_path.partition(":")
    return getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)


def get_unsupported_settings(model: str | type[Detector]) -> set[str]:
    """Return the settings that do not apply to `model`, which is a setting or a class.

    A user's class supports the settings that its code names.
    """
    if isinstance(model, str):
        spec = parse_model_spec(model)
        if not spec.is_python:
            return ModelConfig.get_inapplicable_settings(_resolve_entry(spec).traits)
        model = get_detector_class(model)
    code = str([serialise_code(user_class) for user_class in get_user_classes(model)])
    traits: list[Trait] = ["batched", "prompted"] if model.default_prompt else ["batched"]
    return {
        name
        for name in ModelConfig.get_inapplicable_settings(traits)
        if name == "prompt" or f"'{name}'" not in code
    }


def build_detector(
    config: ModelConfig,
    examples: Sequence[Example] = (),
    detector_class: type[Detector] | None = None,
) -> Detector:
    """Construct a detector, without loading its weights.

    Args:
        config: The model's settings.
        examples: The labelled training images.
        detector_class: The class to construct. Default: the one that `config.model` names.
    """
    detector_class = detector_class or get_detector_class(config.model)
    template = config.prompt or detector_class.default_prompt
    prompt = load_prompt(template, config.system) if template else None
    spec = parse_model_spec(config.model)
    # A class's identity includes its reference, which must not depend on how the path was typed.
    reference = Path(spec.reference).name if spec.is_python else spec.reference
    return detector_class(Setup(reference, config, prompt, examples))


def _suggest_model(text: str, name: str) -> str:
    """Return a hint for the `model` setting `text`, whose `name` is not in the registry."""
    for pattern, prefix in _PREFIX_BY_REFERENCE_PATTERN.items():
        if re.fullmatch(pattern, text, re.IGNORECASE):
            return f"Did you mean '{prefix}:{text}'?"
    return suggest_name(name, MODEL_REGISTRY)


def _resolve_entry(spec: ModelSpec) -> RegistryEntry:
    """Return the entry of `spec`. An `hf:` checkpoint gets the entry of its architecture."""
    if spec.name == "gemini" and re.match(r"(models/)?gemini-decision\b", spec.reference):
        return replace(spec.entry, class_path="remote.decisions:GeminiDecisionDetector")
    if spec.name != "hf":
        return spec.entry
    from transformers.models.auto import modeling_auto

    checkpoint = Checkpoint(spec.reference)
    model_type = checkpoint.config.get("model_type", "")
    architectures = checkpoint.config.get("architectures") or ()
    is_timm_model = "pretrained_cfg" in checkpoint.config
    if is_timm_model or any("ImageClassification" in name for name in architectures):
        return _CLASSIFIER_ENTRY
    if model_type.startswith("moondream"):
        return MODEL_REGISTRY["moondream"]
    if (
        model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or "AutoModelForImageTextToText" in checkpoint.config.get("auto_map", {})
    ):
        return MODEL_REGISTRY["smolvlm" if model_type in ("idefics3", "smolvlm") else "llava"]
    if model_type in modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return MODEL_REGISTRY["clip"]
    raise FakedetError(
        f"{checkpoint.name} is a '{model_type}' model: not a contrastive, chat or "
        f"image-classification one. If it is a vision backbone, use model=probe:{checkpoint.name}."
    )
