"""Explanations of remote models, whose own prompt may give only a bare verdict."""

import numpy as np
import pytest

import fakedet
from fakedet.data.schema import LazyImage
from fakedet.explainers.explanation import compute_explanations, get_uncached_keys
from fakedet.models.base import Judgement
from tests import detectors
from tests.explainers.helpers import (
    ColourCue,
    build_plan,
    create_colour_cue_image,
    explain_image,
)

SIZE = 120, 120


class SometimesBareVerdict(ColourCue):
    """Omits the probability of a third of the perturbed images."""

    def judge(self, images):
        unperturbed = create_colour_cue_image(SIZE)
        return [
            Judgement("real") if image != unperturbed and np.sum(image) % 3 == 0 else judgement
            for image, judgement in zip(images, super().judge(images), strict=True)
        ]


def score_cue(image):
    """Return a P(fake) that follows the cue's brightness, but never changes the verdict."""
    return 0.5 + detectors.crop_cue(np.asarray(image)).mean() / 600


@pytest.mark.parametrize("has_judgement", [False, True])
def test_bare_verdict_is_explained_through_stated_probabilities(gemini, has_judgement):
    server = gemini.start_server(score_image=score_cue)
    image = create_colour_cue_image(SIZE)
    plan = build_plan("occlusion", gemini.build_detector(), image, occlusion_window="240")
    planned_count = len(get_uncached_keys(plan))
    assert not server.requests
    judgement = plan.predictor.predict([LazyImage.from_image(image)])[0] if has_judgement else None
    explanation = compute_explanations(plan, judgement)["occlusion"]
    assert explanation.record.has_regions
    assert explanation.record.score_source == "stated"
    assert "stated P(fake)" in explanation.figure().get_suptitle()
    assert len(server.requests) <= planned_count <= plan.max_call_count
    assert get_uncached_keys(plan) == get_uncached_keys(plan, judgement) == set()


def test_default_gemini_run_has_regions_within_200_calls(gemini):
    server = gemini.start_server(score_image=score_cue)
    gemini.build_detector()  # Points the client at the server.
    result = fakedet.evaluate("gemini", shots=2, explain=1, requests_per_minute=1e6)
    (explanations,) = result.explanations.values()
    assert [record.has_regions for record in explanations.records.values()] == [True, True]
    assert {judgement.source for judgement in result.judgements.values()} == {"verdict"}
    assert len(server.requests) <= 200


def test_bare_verdicts_among_probabilities_count_as_missing():
    explanation = explain_image("lime", SometimesBareVerdict, create_colour_cue_image(SIZE))
    assert explanation.record.unanswered > 20
    assert explanation.record.quality["holdout_r2"] > 0.9
