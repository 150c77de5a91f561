"""Paging through image cards, and the large view of one image."""

from collections.abc import Sequence
from math import ceil

import query_params
import streamlit as st
from rendering import CLICKED_IMAGE_KEY, show_blocks
from widgets import bind_to_param

from fakedet.reporting.named_runs import NamedRun
from fakedet.reporting.sections import images
from fakedet.tracking.schema import get_image_slug


def select_page(item_count: int, page_size: int = 24) -> slice:
    """Show a page selector if `item_count` exceeds `page_size`, and return the selected items."""
    page_count = ceil(item_count / page_size)
    text = query_params.get_value(query_params.PAGE_NUMBER) or ""
    page_number = int(text) if text in map(str, range(1, page_count + 1)) else 1
    if page_count > 1:
        binding = bind_to_param(query_params.PAGE_NUMBER, page_number, lambda value: [str(value)])
        st.pagination(page_count, **binding)
    return slice((page_number - 1) * page_size, page_number * page_size)


def pop_clicked_image(image_names: Sequence[str]) -> str | None:
    """Return the one of `image_names` whose card was clicked, once."""
    if slug := st.session_state.pop(CLICKED_IMAGE_KEY, None):
        return next((name for name in image_names if get_image_slug(name) == slug), None)
    return None


def show_image_dialog(named_runs: Sequence[NamedRun], image_names: Sequence[str]) -> None:
    """Open the clicked image, if it is one of `image_names`, with the outputs of `named_runs`."""
    # This follows all callbacks, so a click wins over the dismissal of the previous dialog.
    if clicked_name := pop_clicked_image(image_names):
        _set_open_image(clicked_name)
    open_slug = query_params.get_value(query_params.OPEN_IMAGE)
    if not open_slug:
        return
    indices = (index for index, name in enumerate(image_names) if get_image_slug(name) == open_slug)
    index = next(indices, None)
    if index is None:
        return
    runs_by_name = {named_run.name: named_run.run for named_run in named_runs}
    repeats = {named_run.run: named_run.repeats for named_run in named_runs}
    # Build the blocks outside the dialog: an exception inside it would not reach main.py.
    blocks = list(images.build_image_detail(runs_by_name, image_names[index], repeats))

    @st.dialog("Image detail", width="large", on_dismiss=lambda: _set_open_image(None))
    def show_dialog() -> None:
        with st.container(horizontal=True, vertical_alignment="center"):
            for label, shortcut, step in (("Previous", "Left", -1), ("Next", "Right", 1)):
                is_disabled = not 0 <= index + step < len(image_names)
                if st.button(label, shortcut=shortcut, disabled=is_disabled):
                    _set_open_image(image_names[index + step])
                    st.rerun()
            st.text(f"{index + 1} of {len(image_names)}")
        show_blocks(blocks)

    show_dialog()


def _set_open_image(image_name: str | None) -> None:
    slugs = [get_image_slug(image_name)] if image_name else []
    query_params.set_values(query_params.OPEN_IMAGE, slugs)
