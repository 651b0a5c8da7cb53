"""Sphinx's settings. tools/docs.sh builds the manual, from a built package and with no network."""

import sys
from pathlib import Path

import fastpool

sys.path.insert(0, str(Path(__file__).parent / "_sphinx"))

project = "fastpool"
version = release = fastpool.__version__
extensions = ["links", "public_api"]
highlight_language = "none"
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fastpool {version}"
html_static_path = ["_sphinx/static"]
html_css_files = ["manual.css"]
html_show_copyright = False
