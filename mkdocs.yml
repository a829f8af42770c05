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
      - guides/variants.md
      - guides/sharded.md
  - Concepts:
      - concepts.md
      - differences.md
      - limits.md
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
