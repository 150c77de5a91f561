"""Serving the Streamlit app in `dashboards/` for the store at MLFLOW_TRACKING_URI."""

import os
import socket
from contextlib import suppress
from importlib import import_module

from fakedet.utils.errors import FakedetError

_LOOPBACK_ADDRESS = "127.0.0.1"
_STREAMLIT_OPTIONS = {
    "server.address": _LOOPBACK_ADDRESS,
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "logger.hideWelcomeMessage": "true",
    "client.toolbarMode": "minimal",
    "runner.magicEnabled": "false",
    "runner.postScriptGC": "false",  # Streamlit would scan the whole heap after every click.
    "global.disableWidgetStateDuplicationWarning": "true",  # The URL sets each widget's value.
}
_DARK_PRIMARY_COLOUR = "#2B8CC4"


def serve_dashboard(port: int) -> None:
    """Serve the dashboard on `port` of the loopback interface, until interrupted.

    Raises:
        FakedetError: If `port` is out of range or in use.
    """
    _require_free_port(port)
    # MLflow would otherwise retry an unreachable server for minutes, behind a blank page.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")

    from streamlit.web import cli

    from fakedet.tracking.client import get_display_uri
    from fakedet.utils import console
    from fakedet.utils.plotting import REAL_COLOUR
    from fakedet.utils.resources import get_resource_directory

    app_path = get_resource_directory("dashboards") / "app.py"
    # Imported before the URL is printed, so that the first page does not wait for them.
    for section in ("leaderboard", "comparison", "explanations"):
        import_module(f"fakedet.reporting.sections.{section}")
    options = _STREAMLIT_OPTIONS | {
        "server.port": port,
        # With both themes given, Streamlit follows the system's setting.
        "theme.light.primaryColor": REAL_COLOUR,
        "theme.dark.primaryColor": _DARK_PRIMARY_COLOUR,
    }
    console.print_result(
        f"The dashboard of {get_display_uri()} is at http://{_LOOPBACK_ADDRESS}:{port} "
        "(Ctrl-C stops it)"
    )
    arguments = [f"--{name}={value}" for name, value in options.items()]
    # The server stops on a signal by raising KeyboardInterrupt, which click would turn into Abort.
    context = cli.main.make_context("streamlit", ["run", str(app_path), *arguments])
    with context, suppress(KeyboardInterrupt):
        cli.main.invoke(context)


def _require_free_port(port: int) -> None:
    if not 0 < port < 2**16:
        raise FakedetError(f"There is no port {port}. Give --port a number from 1 to 65535.")
    try:
        socket.create_server((_LOOPBACK_ADDRESS, port)).close()
    except OSError as error:
        raise FakedetError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. "
            "Choose another with --port."
        ) from error
