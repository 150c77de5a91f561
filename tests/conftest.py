import os
import shutil
import signal

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
# The tolerances are those of fp32 on a CPU. Set this to 0 to try the tests on a GPU.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKEDET_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """checkpoints("clip") is the directory of a tiny random-weight model, built on first use."""
    from tests import tiny_models

    root = tmp_path_factory.mktemp("checkpoints")

    def get_checkpoint(kind):
        if not (root / kind).exists():
            tiny_models.build_checkpoint(kind, root / kind)
        return root / kind

    return get_checkpoint


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Created once, since MLflow's migrations take seconds."""
    import mlflow

    directory = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        mlflow.MlflowClient(f"sqlite:///{directory}/mlflow.db").search_experiments()
    return directory / "mlflow.db"


@pytest.fixture
def client(empty_database, tmp_path, monkeypatch):
    """An empty tracking store, and a working directory of the test's own."""
    import mlflow

    shutil.copy(empty_database, tmp_path / "mlflow.db")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return mlflow.MlflowClient()


def start_mock_provider(name, monkeypatch):
    from tests.remote_helpers import MockProvider

    with MockProvider(name, monkeypatch) as mock_provider:
        yield mock_provider


@pytest.fixture(params=["gemini", "openai"])
def provider(request, monkeypatch):
    yield from start_mock_provider(request.param, monkeypatch)


@pytest.fixture
def gemini(monkeypatch):
    yield from start_mock_provider("gemini", monkeypatch)


@pytest.fixture
def openai(monkeypatch):
    yield from start_mock_provider("openai", monkeypatch)
