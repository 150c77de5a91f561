"""The limits of a detector that lives longer than one command."""

import io
import os

import pytest

from fakedet import FakedetError
from fakedet.inference.predictor import CachedPredictor
from fakedet.serving import served
from fakedet.serving.card import ModelCard
from fakedet.serving.default_versions import DEFAULT_DIRECTORIES, LATEST_VERSION
from fakedet.serving.pipeline import DetectionPipeline, LoadedModel
from fakedet.utils.cache import PREDICTION_CACHE
from tests.data_files import create_photo, save_image
from tests.detectors import Brightness
from tests.remote_helpers import MockProvider, make_grey_image


class RecordingDetector(Brightness):
    def __init__(self):
        super().__init__()
        self.batch_pixel_counts = []

    def judge(self, images):
        self.batch_pixel_counts.append(sum(image.width * image.height for image in images))
        return super().judge(images)


def build_pipeline(detector, pipeline_class=DetectionPipeline):
    summary = ModelCard.read(DEFAULT_DIRECTORIES[LATEST_VERSION]).summary
    card = ModelCard(settings={}, reference="", summary=summary)
    return pipeline_class(card, lambda: LoadedModel(CachedPredictor(detector)))


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def test_served_detector_decodes_a_bounded_number_of_pixels_at_once(monkeypatch):
    monkeypatch.setattr(served, "MAX_DECODED_PIXELS", 25_000)
    sizes = [(100, 100), (100, 100), (200, 200), (100, 100), (100, 100), (100, 100)]
    files = [encode_png(create_photo(seed, size)) for seed, size in enumerate(sizes)]
    detector = RecordingDetector()
    rows = build_pipeline(detector, served.ServedPipeline).detect([*files, b"text"])
    assert detector.batch_pixel_counts == [20_000, 20_000, 10_000]
    assert list(rows.index[rows["verdict"] == "unreadable"]) == [2, 6]
    assert "a served detector's limit" in rows["note"][2]
    assert PREDICTION_CACHE.get_usage()[0] == 0


def test_served_detector_rejects_too_many_images_before_reading_any():
    pipeline = build_pipeline(RecordingDetector(), served.ServedPipeline)
    with pytest.raises(FakedetError, match="257 images, and the limit is 256"):
        pipeline.detect([b""] * 257)


def test_max_calls_limits_each_detect_call_and_not_the_detector(monkeypatch):
    with MockProvider("openai", monkeypatch) as provider:
        provider.start_server()
        pipeline = build_pipeline(provider.build_detector(max_calls=3))
        for level in range(200, 206):
            assert list(pipeline.detect(make_grey_image(level))["verdict"]) == ["fake"]
        with pytest.raises(FakedetError, match="max_calls"):
            pipeline.detect(map(make_grey_image, range(4)))


def test_a_latin_1_file_name_is_escaped(tmp_path):
    try:
        save_image(tmp_path / "images" / os.fsdecode(b"caf\xe9.png"), create_photo(0))
    except OSError, UnicodeError:
        pytest.skip("The file system allows only Unicode names.")
    rows = build_pipeline(Brightness()).detect(tmp_path / "images")
    assert rows["image"][0].endswith(r"caf\xe9.png")
    assert rows["verdict"][0] in ("real", "fake")
