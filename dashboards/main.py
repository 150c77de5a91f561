"""The script that Streamlit reruns on each interaction: the navigation and the current page."""

from pathlib import Path

import query_params
import session_state
import streamlit as st
from rendering import show_blocks
from widgets import EmptyPageError

from fakedet.reporting.blocks import Notice
from fakedet.reporting.sections import runs
from fakedet.tracking.artifacts import UnreadableArtifactError
from fakedet.utils.errors import FakedetError

PAGE_NAMES = ("leaderboard", "compare", "images", "explanations", "evidence", "tuning", "runs")
_LOGO_SVG = Path(__file__).with_name("logo.svg").read_text(encoding="utf-8")

pages = [st.Page(f"views/{name}.py", title=name.title()) for name in PAGE_NAMES]
# Streamlit serves its default page only at /, so /leaderboard needs a separate page object.
home_page = st.Page(
    f"views/{PAGE_NAMES[0]}.py", title=pages[0].title, url_path="home", default=True
)
current_page = st.navigation([*pages, home_page], position="hidden")
st.set_page_config(f"{current_page.title} · fakedet", "🔍", layout="wide")

# Streamlit's built-in navigation would drop the query parameters.
with st.container(key="navigation", horizontal=True, vertical_alignment="center", gap=None):
    st.image(_LOGO_SVG, width=120)
    for page in pages:
        st.page_link(page, query_params=query_params.get_navigation_params())
    st.space("stretch")
    st.button("Reload the store", on_click=session_state.clear_run_collection)

st.header(current_page.title, anchor=False)
try:
    show_blocks(runs.build_missing_artifacts_notice(session_state.get_run_collection().excluded))
    with query_params.batch_defaults():
        current_page.run()
    show_blocks(runs.build_mlflow_ui_hint())
except EmptyPageError as error:
    show_blocks(error.blocks)
except UnreadableArtifactError as error:
    session_state.exclude_unreadable_run(error)
    st.rerun()
except FakedetError as error:
    show_blocks([Notice(str(error), "warning")])
