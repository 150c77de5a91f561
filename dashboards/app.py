"""The dashboard's server. Start it with `fakedet dashboard`."""

from http import HTTPStatus
from pathlib import Path, PurePosixPath

import streamlit as st
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from fakedet.reporting.html import STYLESHEET

_LAYOUT_CSS = Path(__file__).with_name("layout.css").read_text(encoding="utf-8")
_DOCUMENT_PATH = Path(st.__file__).with_name("static") / "index.html"


async def insert_stylesheet(request: Request, call_next: RequestResponseEndpoint) -> Response:
    """Respond to `request` with `call_next`, adding the stylesheet to Streamlit's HTML document.

    The browser loads the code of `st.html` lazily, so a stylesheet sent that way would apply only
    after the page is shown. Until then, a card would ignore clicks outside its button.
    """
    response = await call_next(request)
    is_html = response.headers.get("content-type", "").startswith("text/html")
    is_cached = response.status_code == HTTPStatus.NOT_MODIFIED  # That copy has no stylesheet.
    if PurePosixPath(request.url.path).suffix or not (is_html or is_cached):
        return response
    # In the body, it takes precedence over the rules that Streamlit appends to the head.
    style = f"<style>{STYLESHEET}{_LAYOUT_CSS}</style>"
    document = _DOCUMENT_PATH.read_text(encoding="utf-8").replace("</body>", f"{style}</body>")
    return HTMLResponse(document, headers={"Cache-Control": "no-cache"})


app = st.App(
    Path(__file__).with_name("main.py"),
    middleware=[Middleware(BaseHTTPMiddleware, dispatch=insert_stylesheet)],
)
