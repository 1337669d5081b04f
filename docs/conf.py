import fusedmm

project = "fusedmm"
author = "the fusedmm developers"
copyright = f"2026, {author}"
release = fusedmm.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "numpydoc",
    "matplotlib.sphinxext.plot_directive",
]
exclude_patterns = ["_build"]
default_role = "py:obj"

autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False

plot_formats = ["svg"]
plot_html_show_formats = False
plot_html_show_source_link = False

html_theme = "pydata_sphinx_theme"
html_title = f"fusedmm {release}"
html_show_sourcelink = False
html_sidebars = {"**": []}
html_theme_options = {"header_links_before_dropdown": 6, "navbar_align": "left"}
