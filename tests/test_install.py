"""fakedet installed from a wheel and from a git URL, and used outside the checkout."""

import shutil
import socket
import subprocess
import sysconfig
import time
import venv
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.runs import (
    PROJECT_ROOT,
    create_brightness_dataset,
    get_quick_settings,
    run_command,
    search_runs,
    to_cli_options,
)

OFFLINE_PIP_OPTIONS = "--no-deps", "--no-index", "--no-build-isolation", "--quiet"


def run_checked(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def poll_http_status(server_process, port):
    """Return the first HTTP status from `port`, or None if the server exits or times out."""
    deadline = time.monotonic() + 120
    while server_process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.3)
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}", timeout=5) as response:
            return response.status
    return None


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository."""
    directory = tmp_path_factory.mktemp("repository")
    listing = run_checked("git", "ls-files", "-zco", "--exclude-standard", cwd=PROJECT_ROOT)
    for name in listing.split("\0"):
        if (PROJECT_ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_ROOT / name, directory / name)
    author_options = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for arguments in ("init",), ("add", "."), ("commit", "-m", "Everything"):
        run_checked("git", *author_options, *arguments, cwd=directory)
    return directory


@pytest.fixture(params=["wheel", "git"])
def executable(request, repository, tmp_path):
    """The command in a new virtual environment, which takes only dependencies from this one."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, source = environment / "bin/python", f"git+{repository.as_uri()}"
    pip = python, "-m", "pip"
    if request.param == "wheel":
        run_checked(*pip, "wheel", *OFFLINE_PIP_OPTIONS, "--wheel-dir", tmp_path, source)
        (source,) = tmp_path.glob("*.whl")
    run_checked(*pip, "install", *OFFLINE_PIP_OPTIONS, "--ignore-installed", source)
    module_path = run_checked(python, "-c", "import fakedet; print(fakedet.__file__)", cwd=tmp_path)
    assert Path(module_path).is_relative_to(site_packages)
    return environment / "bin/fakedet"


def test_commands_work_from_an_installed_package(client, executable):
    options = to_cli_options(get_quick_settings("sample"))
    run_checked(executable, "run", *options)
    run_checked(executable, "sweep", "experiments/quick.yaml", *options, "--seed=0", "--explain=0")
    run_checked(executable, "tune", *options, "--trials=1", "--tune-images=1", "--check-images=0")
    run_checked(executable, "report")
    assert [len(search_runs(client, kind)) for kind in ("run", "sweep", "trial")] == [6, 1, 1]
    assert "Table 1" in Path("report/report.html").read_text()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([executable, "dashboard", f"--port={port}"]) as server_process:
        try:
            assert poll_http_status(server_process, port) == 200
        finally:
            server_process.kill()
    first_page_script = (
        "from fakedet.utils.resources import get_resource_directory\n"
        "from streamlit.testing.v1 import AppTest\n"
        "app_path = get_resource_directory('dashboards') / 'main.py'\n"
        "app = AppTest.from_file(app_path, default_timeout=120)\n"
        "assert not app.run().exception and app.header[0].value == 'Leaderboard'"
    )
    run_checked(executable.with_name("python"), "-c", first_page_script)


def test_mlflow_runs_a_git_url_with_a_relative_data_path(client, repository, tmp_path):
    create_brightness_dataset(tmp_path / "mine")
    options = [f"-P{name}={value}" for name, value in get_quick_settings("mine", explain=0).items()]
    process = run_command(
        "run", repository.as_uri(), "--env-manager=local", *options, program="mlflow"
    )
    assert process.returncode == 0, process.stderr
    (run,) = search_runs(client, "run")
    assert run.data.metrics["test/images"] == 12
