# The manual as a site: `mkdocs serve`, with the `docs` extra installed.
site_name: jax_fp4
strict: true
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            extensions: [docs/site_hooks.py:Docstrings]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_", "!^tree_"]
            inherited_members: true
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - getting-started.md
  - Guides:
      - guides/models.md
      - guides/flax.md
      - guides/accuracy.md
      - guides/fusion.md
      - guides/checkpoints.md
      - guides/fine-tuning.md
      - guides/training.md
      - guides/sharding.md
      - guides/layers.md
      - guides/transforms.md
      - guides/buffers.md
  - Reference:
      - api.md
      - reference.md
      - commands.md
      - formats.md
      - hardware.md
      - performance.md
      - changelog.md
  - Internals:
      - contributing.md
      - internals/architecture.md
      - internals/adding-a-kernel.md
      - internals/building.md
      - internals/fusion.md
      - internals/cuda.md
      - internals/libraries.md
      - internals/triton.md
      - internals/cpu.md
