"""Several saved detectors as one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from PIL.Image import Image

from fakedet.data.schema import LazyImage
from fakedet.inference.executors import Executor
from fakedet.inference.predictor import CachedPredictor
from fakedet.models.base import Detector, Judgement, Setup, View
from fakedet.serving.card import EvaluationSummary, ModelCard
from fakedet.serving.default_versions import DEFAULT_VERSIONS
from fakedet.serving.migrations import select_cached_image
from fakedet.serving.pipeline import Detection, DetectionPipeline, LoadedModel

ENSEMBLE_NAME = "The ensemble"
_EPSILON = 1e-12


class Ensemble(DetectionPipeline):
    """Averages P(fake) over detectors. Unlike log-odds, that bounds each member's influence.

    Args:
        members: The saved detectors.
        summary: The result of a run that evaluated them together, if there is one.
    """

    def __init__(
        self, members: Sequence[DetectionPipeline], summary: EvaluationSummary | None = None
    ) -> None:
        self.members = members
        summary = summary or EvaluationSummary(
            run_id="+".join(member.card.summary.run_id for member in members),
            name=ENSEMBLE_NAME,
            data="",
            degrade="none",
            metrics={},
            warnings=[],
        )
        card = ModelCard(settings={}, reference=summary.run_id, summary=summary)
        super().__init__(card, lambda: LoadedModel(_EnsemblePredictor(self)))

    def with_executor(self, executor: Executor | None) -> Ensemble:
        members = [member.with_executor(executor) for member in self.members]
        return Ensemble(members, self.card.summary)

    @property
    def leaves(self) -> list[DetectionPipeline]:
        return [leaf for member in self.members for leaf in member.leaves]

    @property
    def summaries(self) -> list[EvaluationSummary]:
        summaries = [summary for member in self.members for summary in member.summaries]
        if self.decision_rule.threshold is not None:
            summaries.append(self.card.summary)
        return summaries

    @property
    def measured_on(self) -> str:
        summary = self.card.summary
        if summary.metrics:
            description = summary.describe()
        else:
            description = (
                "Together, these detectors have not been measured, and their error rates do not "
                f"carry over: run `fakedet run --model saved:{summary.run_id} --data <directory>`."
            )
        return " ".join([description, *(member.measured_on for member in self.members)])

    def classify(self, images: Sequence[LazyImage]) -> list[Detection]:
        detections = self.classify_with_members(images)
        return list(map(self._combine_detections, detections, images, strict=True))

    def classify_with_members(self, images: Sequence[LazyImage]) -> list[tuple[Detection, ...]]:
        """Return, for each of `images`, the detection of each member."""
        # One member at a time, since only one model stays in memory.
        return list(zip(*(member.classify(images) for member in self.members), strict=True))

    def average_scores(self, detections: Sequence[Detection]) -> Judgement:
        """Return the mean score of the members' `detections` of one image.

        A member for which the image is out of distribution counts only if it is so for all.
        """
        scores, in_distribution_scores = [], []
        for member, detection in zip(self.members, detections, strict=True):
            if detection.verdict == "undecided":
                continue
            score = _centre_score(detection, member.decision_rule.threshold)
            scores.append(score)
            if detection.verdict != "unsure" or member.card.abstention:
                in_distribution_scores.append(score)
        if not scores:
            return Judgement("undecided")
        return Judgement.from_probability(fmean(in_distribution_scores or scores))

    def _combine_detections(self, detections: Sequence[Detection], image: LazyImage) -> Detection:
        combined = self._create_detection(self.average_scores(detections), image)
        member_notes = ", ".join(
            f"{_abbreviate_id(member.card.summary.run_id)} {detection.verdict}"
            + ("" if detection.p_fake is None else f" {detection.p_fake:.2f}")
            for member, detection in zip(self.members, detections, strict=True)
        )
        # An average must not turn abstentions into a verdict that no member gives.
        is_supported = self.decision_rule.threshold is not None or any(
            detection.verdict == combined.verdict for detection in detections
        )
        verdict = combined.verdict if is_supported else "unsure"
        return replace(combined, verdict=verdict, note=f"combined from {member_notes}")


class _EnsembleDetector(Detector):
    cache_name = "_AsModel"
    spreads = False  # Its members are distributed instead.
    batch_size = 32
    """Local members take turns in memory, and each batch loads them again."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__(Setup(ensemble.card.reference))
        self._ensemble = ensemble
        self._predictors = [member.load_predictor() for member in ensemble.members]

    def judge(self, images: Sequence[Image | LazyImage]) -> list[Judgement]:
        lazy_images = [
            select_cached_image(image, self._ensemble.leaves)
            if isinstance(image, LazyImage)
            else LazyImage.from_image(image)
            for image in images
        ]
        detections = self._ensemble.classify_with_members(lazy_images)
        return list(map(self._ensemble.average_scores, detections))

    def identity(self) -> dict[str, Any]:
        members = (
            (
                predictor.fingerprint.fitted_digest,
                member.decision_rule.threshold,
                member.card.normalise,
            )
            for member, predictor in zip(self._ensemble.members, self._predictors, strict=True)
        )
        return {"members": sorted(map(str, members))}

    def view(self, image: Image) -> View:
        return View(image)

    def prepare(self, calls: int) -> None:
        for predictor in self._predictors:
            predictor.budget.check(calls * predictor.detector.settings.repeats)

    def usage(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for predictor in self._predictors:
            total.update(predictor.detector.usage())
        return dict(total)


class _EnsemblePredictor(CachedPredictor):
    """Passes its executor on to the members of `ensemble`."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__(_EnsembleDetector(ensemble))
        self._ensemble = ensemble

    def with_executor(self, executor: Executor | None) -> CachedPredictor:
        return self._ensemble.with_executor(executor).load_predictor() if executor else self

    def get_warnings(self) -> list[str]:
        predictors = (member.load_predictor() for member in self._ensemble.members)
        return [warning for predictor in predictors for warning in predictor.get_warnings()]

    def _load_input(self, image: LazyImage) -> LazyImage:
        """Keep the key of `image`, under which the members' own runs cached their outputs."""
        return image


def _abbreviate_id(run_id: str) -> str:
    return run_id if run_id in DEFAULT_VERSIONS else run_id[:8]


def _centre_score(detection: Detection, threshold: float | None) -> float:
    """Return P(fake) of `detection`, with its odds scaled so that `threshold` maps to 0.5."""
    if detection.p_fake is None:
        return {"real": 0.0, "fake": 1.0}.get(detection.verdict, 0.5)
    threshold = 0.5 if threshold is None else min(max(threshold, _EPSILON), 1 - _EPSILON)
    fake_weight = detection.p_fake * (1 - threshold)
    real_weight = (1 - detection.p_fake) * threshold
    return fake_weight / (fake_weight + real_weight)
