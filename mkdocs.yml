site_name: gmm_xp
site_description: Gaussian mixtures on NumPy, Torch, CuPy, JAX and Dask arrays
site_dir: build/site
use_directory_urls: false # so that the pages open from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/cluster-a-table.md
      - guides/choose-k.md
      - guides/heavy-tails.md
      - guides/mixed-tables.md
      - guides/merge-components.md
      - guides/inference.md
      - guides/report.md
      - guides/classify.md
      - guides/embeddings.md
      - guides/adapt.md
      - guides/measurement-errors.md
      - guides/denoise.md
      - guides/impute.md
      - guides/anomaly-scores.md
      - guides/regression.md
      - guides/batches.md
      - guides/compare-mixtures.md
      - guides/gradients.md
      - guides/from-scikit-learn.md
      - guides/from-mclust.md
  - Reference:
      - defaults.md
      - degenerate-data.md
      - model.md
      - choosing.md
      - options.md
      - data.md
      - backends.md
      - saving.md
      - integration.md
      - performance.md
      - api.md
  - Contributing:
      - development.md
      - one-fit.md

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

watch: [gmm_xp]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
