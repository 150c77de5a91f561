"""Helpers that drive the dashboard through Streamlit's AppTest, without a browser."""

from html import unescape

from streamlit.dataframe_util import convert_arrow_bytes_to_pandas_df
from streamlit.testing.v1 import AppTest

from fakedet.utils.resources import get_resource_directory
from tests.logged_runs import MARKUP

EXPECTED_TEXT = {
    "leaderboard": "Balanced accuracy by model and shots",
    "compare": "95% CI excludes zero",
    "images": MARKUP,
    "explanations": "Overlap between explanations",
    "evidence": "jpeg:30",
    "tuning": "Pareto front",
    "runs": MARKUP,
}
"""For each page, text that it shows for the shared store."""


def open_page(name, app=None, **query_params):
    """Run the page `name` in `app`, or in a new session with `query_params`."""
    if app is None:
        app_path = get_resource_directory("dashboards") / "main.py"
        app = AppTest.from_file(app_path, default_timeout=120)
        app.query_params.update(query_params)
    return app.switch_page(f"views/{name}.py").run()


def get_html(app):
    """Return the HTML of `app` without its stylesheet, and require that it raised nothing."""
    assert not app.exception
    return "\n".join(
        html.proto.body for html in app.get("html") if "<style>" not in html.proto.body
    )


def get_tables(app):
    """Return the displayed text of each table in `app`, by the table's name."""
    assert not app.exception
    tables = {}
    for element in app.dataframe:
        display_values = element.proto.arrow_data.styler.display_values
        tables[element.proto.alt] = convert_arrow_bytes_to_pandas_df(display_values)
    return tables


def get_text(app):
    """Return all the text that `app` displays, except that of its selectors."""
    texts = [element.value for element in (*app.text, *app.code, *app.caption, *app.markdown)]
    for table in get_tables(app).values():
        texts += [*table.columns, *map(str, table.to_numpy().ravel())]
    return "\n".join([unescape(get_html(app)), *texts])


def tick_rows(app, table_name, row_indices):
    """Select the rows at `row_indices` in the table `table_name`, and rerun `app`."""
    key = next(table.key for table in app.dataframe if table.proto.alt == table_name)
    app.session_state[key] = {"selection": {"rows": row_indices, "columns": [], "cells": []}}
    return app.run()


def get_widget(app, label):
    """Return the widget of `app` that has `label`."""
    widgets = (*app.selectbox, *app.multiselect, *app.toggle, *app.button, *app.text_input)
    return next(widget for widget in widgets if widget.label == label)


def select_option(app, label, substring):
    """Select the first option that contains `substring` in the widget `label`, and rerun `app`."""
    widget = get_widget(app, label)
    return widget.select(next(option for option in widget.options if substring in option)).run()
