"""A saved detector as an MLflow model: portability, trust in its code, and serving."""

import base64
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import mlflow
import pandas as pd
import pytest

import fakedet
from fakedet.tracking import packaging
from tests.runs import PROJECT_ROOT, create_brightness_dataset, create_run, download_artifacts

DETECTOR_SOURCE = """
import skimage
from fakedet import Detector, Judgement

class MeanIntensity(Detector):
    def judge(self, images):
        return [Judgement.from_probability(skimage.img_as_float(image).mean()) for image in images]
"""
LOAD_WITHOUT_FAKEDET = """
import sys
sys.path.append({site_packages!r})
import importlib.util, pathlib, mlflow, pandas
assert not importlib.util.find_spec("fakedet")
images = pandas.DataFrame({{"image": [pathlib.Path({image!r}).read_bytes()]}})
print(mlflow.pyfunc.load_model("model").predict(images)["p_fake"][0])
"""


@pytest.fixture
def run_id(client, tmp_path):
    """A run of a user's detector, whose saved model is copied to `export/model`."""
    (tmp_path / "custom.py").write_text(DETECTOR_SOURCE)
    data = create_brightness_dataset(tmp_path / "data")
    run = create_run(data, model="python:custom.py:MeanIntensity", explain=0)
    shutil.copytree(download_artifacts(client, run.run_id) / "detector", tmp_path / "export/model")
    return run.run_id


def test_detector_loads_without_fakedet_its_source_file_or_its_store(run_id, tmp_path):
    image = tmp_path / "data/test/fake/1.png"
    expected = fakedet.detect(image, run_id)["p_fake"][0]
    (tmp_path / "custom.py").unlink()
    requirements = (tmp_path / "export/model/requirements.txt").read_text()
    assert "scikit-image==" in requirements
    assert "fakedet" not in requirements
    for file in (tmp_path / "export/model").rglob("*.*"):
        assert str(PROJECT_ROOT).encode() not in file.read_bytes()

    # With -S, the libraries are importable but an editable install of fakedet is not.
    site_packages = sysconfig.get_path("purelib")
    script = LOAD_WITHOUT_FAKEDET.format(site_packages=site_packages, image=str(image))
    environment = os.environ | {"FAKEDET_TRUST_REMOTE_CODE": "1"}
    del environment["MLFLOW_TRACKING_URI"]
    process = subprocess.run(
        [sys.executable, "-I", "-S", "-c", script],
        cwd=tmp_path / "export",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) == pytest.approx(expected)


def test_bundled_code_is_trusted_only_from_the_local_store(client, run_id, tmp_path):
    image, exported_model = tmp_path / "data/test/fake/1.png", tmp_path / "export/model"
    expected = fakedet.detect(image, run_id)
    (tmp_path / "custom.py").write_text("raise SystemExit('the edited file was executed')")
    stored_model = client.get_run(run_id).info.artifact_uri.removeprefix("file://") + "/detector"
    for reference in (run_id, stored_model):
        pd.testing.assert_frame_equal(fakedet.detect(image, reference), expected)
    trusted = fakedet.detect(image, exported_model, trust_remote_code=True)
    pd.testing.assert_frame_equal(trusted, expected)

    with pytest.raises(fakedet.FakedetError, match="--trust-remote-code"):
        fakedet.load_detector(exported_model)
    bundled_code = exported_model / "data/bundle/detector.py"
    bundled_code.write_text("raise SystemExit('untrusted code was executed')")
    with pytest.raises(fakedet.FakedetError, match="--trust-remote-code"):
        fakedet.load_detector(exported_model.as_uri())


def test_pyfunc_model_accepts_bytes_base64_and_data_uris_but_not_paths(run_id, tmp_path):
    image = tmp_path / "data/test/fake/1.png"
    encoded = base64.b64encode(image.read_bytes()).decode()
    inputs = [image.read_bytes(), encoded, f"data:image/png;base64,{encoded}", str(image)]
    model = mlflow.pyfunc.load_model(f"runs:/{run_id}/detector")
    outputs = model.predict(pd.DataFrame({"image": inputs}))
    assert list(outputs["p_fake"][:3]) == [fakedet.detect(image, run_id)["p_fake"][0]] * 3
    assert outputs["verdict"][3] == "unreadable"
    assert "12 test images of data" in outputs["measured_on"][0]


def test_detector_store_imports_neither_mlflow_nor_pandas():
    script = (
        "import sys; from fakedet.tracking.detector_store import MlflowDetectorStore; "
        "MlflowDetectorStore(); print(sorted({'mlflow', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_code_archive_has_every_detector_module_and_no_stray_file(tmp_path, monkeypatch):
    package = tmp_path / "fakedet"
    ignore = shutil.ignore_patterns("__pycache__", "sample", "redrawn")
    shutil.copytree(PROJECT_ROOT / "fakedet", package, ignore=ignore)
    stray_paths = [".env", "my_keys.py", "models/notes.txt", "serving/default/default-v1/key.json"]
    for path in stray_paths:
        (package / path).write_text("KEY = 'secret'")
    monkeypatch.setattr(packaging, "_PACKAGE_DIRECTORY", package)
    monkeypatch.setattr(packaging, "REFERENCE_IMAGES", [])
    _, archive_path = packaging._write_code(tmp_path)
    with zipfile.ZipFile(archive_path) as archive:
        paths = {name.removeprefix("fakedet/") for name in archive.namelist()}
    assert paths.isdisjoint(stray_paths)
    expected_files = [
        file
        for directory in ("models", "prompts", "inference", "serving/default")
        for file in (package / directory).rglob("*.*")
    ]
    expected_paths = {file.relative_to(package).as_posix() for file in expected_files}
    assert expected_paths - set(stray_paths) - paths == set()
