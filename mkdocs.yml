site_name: lookalike
site_description: Interpretable image similarity, medical images first.
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
# Nothing may load from another host. So there is no `repo_url`, for which the theme fetches statistics,
# and no `offline` plugin, which takes a script from a CDN.
theme:
  name: material
  font: false
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
extra_css: [manual.css]
markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  # Shows files from outside docs/ as pages, so that they need no second copy.
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [docs/expand_options.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Overview: index.md
  - Getting started:
      - install.md
      - first-run.md
      - folder.md
      - table.md
      - dicom.md
      - dicom-table.md
      - few-labels.md
      - Changelog: changelog.md
  - Your data:
      - data.md
      - findings.md
      - numbers.md
      - images.md
      - cases.md
      - scans.md
      - video.md
      - inspect.md
      - audit.md
      - labelling.md
      - privacy.md
      - sharing.md
      - public-data.md
  - Training:
      - training.md
      - backbones.md
      - methods/index.md
      - Methods:
          - methods/auto.md
          - methods/adsl.md
          - methods/dsl.md
          - methods/dcml.md
          - methods/a-grouping.md
          - methods/diva.md
          - methods/single.md
          - methods/classifier.md
      - compare.md
      - cache.md
      - scaling.md
  - Using a model:
      - metrics.md
      - validation.md
      - searching.md
      - predicting.md
      - thresholds.md
      - explanations.md
      - masks.md
      - server.md
      - runtime.md
      - export.md
      - python.md
  - Measurements:
      - results.md
      - Benchmarks: benchmarks.md
      - trial.md
  - Reference:
      - reference.md
      - glossary.md
      - extending.md
      - architecture.md
