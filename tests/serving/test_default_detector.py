"""The default detector, with a tiny backbone in place of its own, and its thresholds."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, logit, ndtr

import fakedet
from fakedet.config import RunConfig
from fakedet.evaluation.configuration import resolve_config
from fakedet.inference.predictor import CachedPredictor
from fakedet.serving.abstention import fit_abstention_thresholds
from fakedet.serving.card import AbstentionThresholds, ModelCard
from fakedet.serving.default_versions import DEFAULT_DIRECTORIES, DEFAULT_VERSIONS, LATEST_VERSION
from fakedet.serving.serialization import save_detector
from fakedet.tracking import schema
from tests.data.test_provenance import CAPTURED, EDITED, GENERATED, encode_image
from tests.probe_helpers import build_general_detector, create_examples, create_noise_image
from tests.runs import PROJECT_ROOT, create_brightness_dataset, create_run
from tests.signing import create_action, sign_jpeg

SHIPPED_CARD = ModelCard.read(DEFAULT_DIRECTORIES[LATEST_VERSION])
IMPORT_CHECK_SCRIPT = """
import sys
from fakedet.cli.commands import app
app(["detect", sys.argv[1], "--format", "json"], standalone_mode=False)
assert not {"torch", "pandas", "numpy", "mlflow"} & sys.modules.keys()
"""


@pytest.fixture
def tiny_default(checkpoints, tmp_path, monkeypatch):
    directory, backbone = tmp_path / "default", checkpoints("siglip")
    directory.mkdir()
    predictor = CachedPredictor(build_general_detector(backbone, examples=create_examples(4)))
    save_detector(
        directory, predictor, RunConfig(model=f"general:{backbone}"), SHIPPED_CARD.summary
    )
    thresholds = AbstentionThresholds(real_below=0.3, fake_above=0.7, error_rate=0.05)
    ModelCard.read(directory).model_copy(update={"abstention": thresholds}).write(directory)
    monkeypatch.setitem(DEFAULT_DIRECTORIES, LATEST_VERSION, directory)
    return directory


@pytest.mark.parametrize("version", DEFAULT_VERSIONS)
def test_only_a_small_head_and_its_card_are_shipped(version):
    files = list(DEFAULT_DIRECTORIES[version].iterdir())
    card = fakedet.load_detector(version).card
    assert card.summary.run_id == version
    assert {file.name for file in files} == {"detector.json", "state.safetensors"}
    assert sum(file.stat().st_size for file in files) < 10**6
    regular, thumbnail = card.abstention, card.thumbnail_abstention
    assert regular.real_below < regular.fake_above <= thumbnail.fake_above
    assert card.training_sources
    assert "non-commercial" not in {source.licence for source in card.training_sources}
    assert "poidh" not in {source.name for source in card.training_sources}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "default"}, {"model": LATEST_VERSION}),
        ({"model": "default-v1"}, {"model": "default-v1"}),
        ({"model": "saved:default+defaults"}, {"model": f"saved:{LATEST_VERSION}+defaults"}),
        ({"model": "gemini", "hint": "default"}, {"hint": LATEST_VERSION}),
        ({"model": "hf:default"}, {"model": "hf:default"}),
    ],
)
def test_settings_record_the_version(settings, expected):
    assert resolve_config(settings).model_dump(include=set(expected)) == expected


def test_stored_ensemble_keeps_its_version(tiny_default, client, tmp_path, monkeypatch):
    data = create_brightness_dataset(tmp_path / "data")
    member_id = create_run(data, explain=0).run_id
    monkeypatch.setitem(DEFAULT_DIRECTORIES, "default-v1", tiny_default)
    run_id = fakedet.evaluate(f"default-v1+{member_id}", data).log()
    expected = fakedet.detect(data / "test", run_id)
    # Earlier releases logged no version.
    logged_settings = client.get_run(run_id).data.tags[schema.SETTINGS_TAG]
    client.set_tag(run_id, schema.SETTINGS_TAG, logged_settings.replace("default-v1", "default"))
    monkeypatch.setitem(DEFAULT_DIRECTORIES, LATEST_VERSION, tmp_path / "must not be read")
    assert fakedet.detect(data / "test", run_id).equals(expected)


def test_the_score_alone_decides_whatever_the_size(tiny_default):
    real, fake = create_noise_image("real", 100), create_noise_image("fake", 100)
    images = [real, fake, Image.blend(real, fake, 0.5), real.resize((900, 600), 0)]
    rows = fakedet.detect(
        [*images, real.crop((0, 0, 64, 64)), create_noise_image("real", 1, (900, 64))]
    )
    assert list(rows["verdict"]) == ["real", "fake", "unsure", "real", "real", "real"]
    assert rows["p_fake"].notna().all()
    assert set(rows["evidence"]) == {"pixels"}
    assert rows["note"][1] == "an estimated 5% or fewer of photographs score above 0.70"


def test_a_thumbnail_must_pass_its_own_thresholds(tiny_default):
    strict = AbstentionThresholds(real_below=0.3, fake_above=0.9999, error_rate=0.05)
    card = ModelCard.read(tiny_default)
    card.model_copy(update={"thumbnail_abstention": strict}).write(tiny_default)
    real, fake = create_noise_image("real", 100), create_noise_image("fake", 100)
    rows = fakedet.detect([real, fake, fake.resize((384, 256), 0)])
    assert list(rows["verdict"]) == ["real", "unsure", "fake"]


def test_only_a_declared_generation_overrules_the_pixels(tiny_default):
    files = [
        sign_jpeg(encode_image(), [create_action("created", kind)])
        for kind in (GENERATED, EDITED, CAPTURED)
    ]
    rows, pixels = fakedet.detect(files), fakedet.detect(files, pixels_only=True)
    assert list(rows["evidence"]) == ["metadata", "pixels", "pixels"]
    assert rows["verdict"][0] == "fake"
    assert rows[["verdict", "p_fake"]][1:].equals(pixels[["verdict", "p_fake"]][1:])
    assert ["Writer" in note for note in rows["note"]] == [True, True, False]
    assert set(pixels["evidence"]) == {"pixels"}
    assert not pixels["note"].str.contains("Writer").any()


def test_a_file_that_fails_only_on_decoding_does_not_affect_the_others(tiny_default):
    rows = fakedet.detect([encode_image(), encode_image()[:-900], encode_image("PNG")])
    assert list(rows["verdict"] == "unreadable") == [False, True, False]


def test_metadata_needs_no_run_no_model_and_no_heavy_import(tmp_path):
    (file := tmp_path / "made.jpg").write_bytes(
        sign_jpeg(encode_image(), [create_action("created", GENERATED)])
    )
    output = json.loads(
        subprocess.check_output([sys.executable, "-c", IMPORT_CHECK_SCRIPT, file], cwd=PROJECT_ROOT)
    )
    assert [(row["verdict"], row["evidence"]) for row in output["images"]] == [("fake", "metadata")]
    assert "The default detector was measured" in output["measured_on"]


def simulate_scores(rng, source_count, gap, source_sd=1):
    """Return scores, labels and sources, for `source_count` sources of 40 images in each class."""
    sources = np.repeat(np.arange(2 * source_count), 40)
    is_fake = sources % 2 == 1
    source_means = source_sd * rng.normal(size=2 * source_count)
    log_odds = source_means[sources] + rng.normal(size=len(sources)) + gap * (is_fake - 0.5)
    return expit(log_odds), is_fake, sources


@pytest.mark.parametrize("source_sd", [0.3, 1])
def test_thresholds_meet_their_error_rate_with_95_percent_confidence(source_sd):
    rng = np.random.default_rng(0)
    fits = [
        fit_abstention_thresholds(*simulate_scores(rng, 20, 1, source_sd), 0.05) for _ in range(150)
    ]
    margins = [(logit(fit.fake_above) + 0.5, 0.5 - logit(fit.real_below)) for fit in fits]
    error_rates = ndtr(-np.array(margins) / np.hypot(1, source_sd))
    # With 300 thresholds, a true confidence of 95% is above 92.5% with probability 0.97.
    assert (error_rates <= 0.05).mean() > 0.925
    assert error_rates.mean() > 0.015


@pytest.mark.parametrize("source_count", [1, 2])
def test_too_few_sources_give_no_verdict(source_count):
    scores = simulate_scores(np.random.default_rng(0), source_count, 1, source_sd=3)
    thresholds = fit_abstention_thresholds(*scores, 0.05)
    assert (thresholds.real_below, thresholds.fake_above) == (0, 1)


def test_well_separated_classes_have_no_abstention_range():
    thresholds = fit_abstention_thresholds(*simulate_scores(np.random.default_rng(0), 20, 20), 0.05)
    assert 0.4 < thresholds.real_below == thresholds.fake_above < 0.6


@pytest.mark.parametrize("field", ["abstention", "thumbnail_abstention"])
def test_a_run_counts_as_fake_exactly_what_detect_calls_fake(tiny_default, tmp_path, field):
    data = create_brightness_dataset(tmp_path / "data", images_per_class=12)
    scores = fakedet.evaluate("default", data).predictions["p_fake"]
    lenient = AbstentionThresholds(real_below=0, fake_above=scores.quantile(0.2), error_rate=0.05)
    strict = AbstentionThresholds(real_below=0, fake_above=scores.quantile(0.7), error_rate=0.05)
    card = ModelCard.read(tiny_default)
    card.model_copy(update={"abstention": lenient, field: strict}).write(tiny_default)

    predictions = fakedet.evaluate("default", data).predictions
    detections = fakedet.detect([data / name for name in predictions["image"]])

    expected = list(scores > strict.fake_above)
    assert expected != list(scores > lenient.fake_above)
    assert list(predictions["prediction"] == "fake") == expected
    assert list(detections["verdict"] == "fake") == expected
