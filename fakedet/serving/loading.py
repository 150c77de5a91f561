"""Resolution of a run id, model URI or directory to a saved detector."""

import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fakedet.config import ModelConfig
from fakedet.serving.card import (
    BUNDLE_DIRECTORY,
    SPECIALIST_DIRECTORY,
    EvaluationSummary,
    ModelCard,
)
from fakedet.serving.default_versions import DEFAULT_DETECTOR, DEFAULT_DIRECTORIES, pin_references
from fakedet.serving.pipeline import DetectionPipeline, LoadedModel
from fakedet.serving.served import ServedPipeline
from fakedet.utils.errors import FakedetError

if TYPE_CHECKING:
    from fakedet.inference.executors import Executor

type DetectorReferences = str | Path | Sequence[str | Path]


class DetectorStore(Protocol):
    """Where the detectors of logged runs are kept."""

    def download_bundle(self, reference: str, destination: Path) -> Path:
        """Download the run id or model URI `reference` to `destination`, and return its bundle."""

    def find_ensemble(self, reference: str) -> tuple[str, EvaluationSummary] | None:
        """If the run `reference` evaluated an ensemble, return its members and its result."""

    def is_local_bundle(self, bundle: Path, is_download: bool) -> bool:
        """Return whether `bundle` is in the user's local store, or with `is_download` a copy."""


def open_detector(
    reference: DetectorReferences,
    store: DetectorStore | None = None,
    executor: Executor | None = None,
    **settings: Any,
) -> DetectionPipeline:
    """Return a saved detector, whose model is built when an image first needs it.

    Args:
        reference: A run id, a model URI, a directory, `default` or one of its versions. Several,
            in a list or joined by +, give an ensemble.
        store: Resolves run ids and model URIs.
        executor: Runs the model. Default: on this machine.
        **settings: Model settings for this machine, such as `device` or `trust_remote_code`.
    """
    ModelConfig.parse(settings)
    references = _split_references(reference)
    if len(references) == 1:
        detector = _open_reference(references[0], store, settings)
    else:
        detector = _open_ensemble(references, store, settings)
    return detector.with_executor(executor) if executor else detector


def open_bundle(
    directory: Path,
    settings: dict[str, Any],
    store: DetectorStore | None = None,
    is_ensemble_member: bool = False,
    is_download: bool = False,
    is_served: bool = False,
) -> DetectionPipeline:
    """Return the detector that `save_detector` wrote.

    Args:
        directory: The bundle.
        settings: Model settings for this machine.
        store: The user's store. The code of a bundle from there is trusted.
        is_ensemble_member: Whether `settings` are shared, so that some may not apply.
        is_download: Whether `directory` is a private copy, which nobody else can modify.
        is_served: Whether it answers a server's requests, so that its memory and cache are bounded.
    """
    card = ModelCard.read(directory)

    def load_trusted_model() -> LoadedModel:
        from fakedet.models.registry import parse_model_spec
        from fakedet.serving.serialization import load_model
        from fakedet.serving.specialist import Specialist

        spec = parse_model_spec(str(card.settings.get("model")))
        needs_trust = spec.is_python and not ModelConfig.parse(settings).trust_remote_code
        if needs_trust and not (store and store.is_local_bundle(directory, is_download)):
            raise FakedetError(
                f"This detector runs its own Python code ({spec.reference}), and is not in "
                "your local store. If you trust it, pass --trust-remote-code (in Python, "
                "trust_remote_code=True; for a server, FAKEDET_TRUST_REMOTE_CODE=1)."
            )
        specialist = None
        if card.settings.get("hint"):
            specialist_directory = directory / SPECIALIST_DIRECTORY
            specialist = Specialist(
                open_bundle(specialist_directory, settings, store, True, is_download, is_served)
            )
        return load_model(directory, settings, is_ensemble_member, specialist)

    pipeline_class = ServedPipeline if is_served else DetectionPipeline
    return pipeline_class(card, load_trusted_model, directory=directory)


def _split_references(reference: DetectorReferences) -> list[str]:
    references = []
    for item in map(str, [reference] if isinstance(reference, str | Path) else reference):
        is_directory = item != DEFAULT_DETECTOR and Path(item).expanduser().is_dir()
        references += [item] if is_directory else pin_references(item).split("+")
    if not (references and all(references)):
        raise FakedetError(f"'{reference}' names no detector. Give a run's id, or leave it out.")
    return list(dict.fromkeys(references))


def _open_ensemble(
    references: Sequence[str],
    store: DetectorStore | None,
    settings: dict[str, Any],
    summary: EvaluationSummary | None = None,
) -> DetectionPipeline:
    from fakedet.serving.ensemble import Ensemble

    members = [
        _open_reference(reference, store, settings, is_ensemble_member=True)
        for reference in references
    ]
    return Ensemble(members, summary)


def _open_reference(
    reference: str,
    store: DetectorStore | None,
    settings: dict[str, Any],
    is_ensemble_member: bool = False,
) -> DetectionPipeline:
    if reference in DEFAULT_DIRECTORIES:
        return open_bundle(DEFAULT_DIRECTORIES[reference], settings, store, is_ensemble_member)
    directory = Path(reference).expanduser() / "data" / BUNDLE_DIRECTORY
    if directory.is_dir():
        return open_bundle(directory.absolute(), settings, store, is_ensemble_member)
    if store is None:
        raise FakedetError(
            f"There is no saved detector at '{reference}'. Without a tracking store, give "
            "`default` or the directory of a downloaded detector."
        )
    if ensemble := store.find_ensemble(reference):
        member_references, summary = ensemble
        return _open_ensemble(_split_references(member_references), store, settings, summary)
    download_directory = tempfile.TemporaryDirectory(prefix="fakedet-")
    directory = store.download_bundle(reference, Path(download_directory.name))
    detector = open_bundle(directory, settings, store, is_ensemble_member, is_download=True)
    weakref.finalize(detector, download_directory.cleanup)
    return detector
