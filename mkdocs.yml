site_name: fastclone
site_description: Copy PyTorch models quickly, and correctly
site_dir: build/site
strict: true

nav:
  - Getting started:
      - index.md
      - installing.md
  - Guides:
      - guides/ema.md
      - guides/checkpoints.md
      - guides/reference-policies.md
      - guides/layer-stacks.md
      - guides/averaging.md
      - guides/sharded.md
  - Concepts:
      - concepts.md
      - rare-cases.md
      - differences.md
  - Reference:
      - reference.md
  - Performance:
      - performance.md
      - accelerators.md
  - Contributing:
      - contributing.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  # It reads the source without importing it, so the build needs no torch.
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 4
            members_order: source
            merge_init_into_class: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
