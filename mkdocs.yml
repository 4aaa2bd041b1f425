site_name: lookalike
site_description: Interpretable image similarity, medical images first.
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # It would load from a CDN.
extra_css: [manual.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Your data:
      - data.md
      - images.md
      - inspect.md
      - public-data.md
  - Training:
      - training.md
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
      - scaling.md
  - Using a model:
      - figures.md
      - search.md
      - explanations.md
      - masks.md
      - server.md
      - export.md
      - python.md
  - Reference:
      - results.md
      - extending.md
      - architecture.md
