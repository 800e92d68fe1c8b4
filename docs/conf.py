"""Settings for Sphinx, which `make docs` runs."""

project = "bhmopt"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = "bhmopt"
html_show_copyright = False

# Docstrings mark code with single backticks, as the guides do.
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_default_options = {"undoc-members": True}
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"
