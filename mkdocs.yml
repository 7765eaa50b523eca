site_name: gradlib
site_description: JAX ops with derivatives that are right at every order, and fast tabulated DeePMD potentials

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Start: index.md
  - Potentials:
      - potentials.md
      - your-own-potential.md
      - training.md
      - dynamics.md
      - lammps.md
      - properties.md
      - tensors.md
      - many-devices.md
      - command-line.md
      - formats.md
      - model-files.md
  - Tables:
      - tables.md
      - learning.md
      - derivatives.md
      - backends.md
  - Other ops:
      - ops.md
      - sparse-attention.md
      - debugging.md
      - porting.md
  - Project:
      - benchmarks.md
      - architecture.md
  - Reference:
      - reference/gradlib.md
      - reference/tabulate.md
      - reference/atomistic.md
      - reference/array.md
      - reference/math.md
      - reference/sparse.md
      - reference/compat.md
      - reference/debug.md

validation:
  omitted_files: warn
  anchors: warn

hooks: [scripts/manual_hooks.py]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            extensions: [scripts/fenced_doctests.py]
            inherited_members:
              [dtype, error, order, outside, rows, width]
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
