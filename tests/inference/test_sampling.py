"""The settings `prefill`, `temperature` and `repeats`, on remote and local chat models."""

import pytest
import torch

from fakedet.config import ModelConfig
from fakedet.data.schema import LazyImage
from fakedet.inference.predictor import CachedPredictor
from fakedet.models.local.decoding import TokenSampler
from fakedet.models.outputs import ChatJudgement
from fakedet.models.query import Query
from fakedet.models.registry import build_detector
from fakedet.models.voting import combine_votes
from fakedet.utils.errors import FakedetError
from tests.models.local.test_generative import IMAGES, build_chat_detector
from tests.remote_helpers import make_examples, make_lazy_images
from tests.servers import build_openai_error


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("real fake fake fake", ("fake", 0.75, 0.5)),
        ("real real real", ("real", 0, 0)),
        ("real fake", ("undecided", 0.5, 1)),
        ("undecided fake", ("fake", 1, 1)),
        ("undecided undecided", ("undecided", None, 0)),
    ],
)
def test_votes_give_a_verdict_a_share_and_a_flip_rate(verdicts, expected):
    judgement = combine_votes([ChatJudgement(verdict, 0.9) for verdict in verdicts.split()])
    assert (judgement.prediction, judgement.p_fake, judgement.flip_rate) == expected


def test_raising_repeats_pays_only_for_the_new_samples(provider):
    server = provider.start_server(script=["Fake", "Real", "Fake", "Real", "Real"])
    images = make_lazy_images(1)
    settings = {"prompt": "sentence", "temperature": 0.7}
    first = provider.build_predictor(repeats=3, **settings)
    assert first.predict(images)[0].p_fake == pytest.approx(2 / 3)

    second = provider.build_predictor(repeats=5, max_calls=2, **settings)
    assert len(second.get_uncached_keys(images)) == 2
    assert second.score(images) == [0.4]
    assert second.with_graded_scores() is second
    assert second.fingerprint.model_digest != first.fingerprint.model_digest
    options = [request.body.get("generationConfig", request.body) for request in server.requests]
    assert [option["temperature"] for option in options] == [0.7] * 5
    assert len({option["seed"] for option in options}) == 5


def test_repeats_count_against_max_calls(provider):
    server = provider.start_server()
    with pytest.raises(FakedetError, match="needs up to 6 calls"):
        provider.build_predictor(repeats=3, max_calls=5).predict(make_lazy_images(2))
    assert not server.requests


def test_rejected_temperature_is_an_error(openai):
    openai.start_server(script=[build_openai_error(400, "Unsupported: temperature")])
    with pytest.raises(FakedetError, match=r"Remove temperature=0\.7"):
        openai.judge_grey_image(temperature=0.7)


@pytest.mark.parametrize("reply", [" fake.", "The image is fake."])
def test_compatible_server_continues_the_prefill(openai, reply):
    server = openai.start_server(script=["Real", reply])
    images = make_lazy_images(1)
    openai.build_predictor(prompt="sentence").predict(images)
    predictor = openai.build_predictor(prompt="sentence", prefill="The image is")
    assert predictor.predict(images)[0].response == "The image is fake."
    body = server.requests[-1].body
    assert body["messages"][-1] == {"role": "assistant", "content": "The image is"}
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "gemini", "prefill": "So"}, "ends with a model turn"),
        ({"model": "openai:gpt-6", "prefill": "So"}, "does not continue"),
        ({"model": "openai:gpt-6", "prefill": "So", "prompt": "structured"}, "JSON"),
        ({"model": "openai-decisions", "repeats": 3}, "Decisions API"),
    ],
)
def test_unsupported_setting_is_rejected_with_the_reason(monkeypatch, settings, reason):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(FakedetError, match=reason):
        build_detector(ModelConfig(**settings), make_examples())


def test_sampler_follows_the_tempered_distribution():
    sampler, logits = TokenSampler(0.5, seed=0), torch.tensor([1.0, 2.0]).log()
    frequency = sum(sampler.select_token(logits) for _ in range(2000)) / 2000
    assert frequency == pytest.approx(0.8, abs=0.03)


@torch.inference_mode()
def test_local_sampling_depends_on_the_seed_and_not_on_the_batch(checkpoints):
    detector = build_chat_detector(checkpoints("idefics3"), 1, temperature=2)
    queries = [Query(IMAGES[0], seed, "The image") for seed in range(3)]
    generations = detector.generate_with_prefix_cache(queries, [], 6)
    assert len({tuple(reply) for _, reply in generations}) == 3
    for query, (logits, reply) in zip(queries, generations, strict=True):
        expected = detector.generate_without_prefix_cache(query, [], 6)
        assert reply == expected.reply_tokens
        assert torch.allclose(logits, expected.logits, atol=1e-3)


def test_local_prefill_starts_the_reply_and_changes_the_score(checkpoints):
    plain, prefilled = (
        CachedPredictor(
            build_chat_detector(checkpoints("idefics3"), 0, prefill=prefill, max_new_tokens=3)
        )
        for prefill in (None, "Let me check")
    )
    images = [LazyImage.from_image(IMAGES[0])]
    (judgement,) = prefilled.predict(images)
    assert judgement.response.startswith("Let me check")
    assert "\nAnswer:" in judgement.response
    assert prefilled.score(images) == [judgement.p_fake] != plain.score(images)
    assert prefilled.call_count == 1


def test_local_repeats_need_sampling(checkpoints):
    assert build_chat_detector(checkpoints("idefics3"), 0, repeats=3).temperature == 1
    with pytest.raises(FakedetError, match="temperature=0"):
        build_chat_detector(checkpoints("idefics3"), 0, repeats=3, temperature=0)
