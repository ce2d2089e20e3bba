site_name: ascendjax
site_description: A differentiable JAX reference for Huawei Ascend's low-precision arithmetic
use_directory_urls: false # So that the built site also opens from a folder.
hooks:
  - scripts/site_pages.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_bases: false
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            # One entry often describes several arguments, as in "x1, x2".
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Home: index.md
  - concepts.md
  - The chips' arithmetic:
      - operator.md
      - vector-unit.md
      - tutorials/framework.md
      - layer-operators.md
      - formats.md
      - chips.md
      - speed.md
  - Layers and models:
      - tutorials/model.md
      - training.md
      - models.md
      - tutorials/checkpoint.md
      - checkpoints.md
      - model-study.md
  - Checking a device:
      - tutorials/kernel.md
      - tutorials/ands.md
      - torch-npu.md
      - verifying.md
      - diagnosis.md
      - verifying-quantizers.md
      - comparing.md
      - campaign.md
  - Files and commands:
      - files.md
      - command-line.md
  - API reference:
      - api/operators.md
      - api/vector.md
      - api/quantizing.md
      - api/layers.md
      - api/checking.md
      - api/aclnn.md
      - api/reference.md
  - The project:
      - upgrading.md
      - architecture.md
      - CONTRIBUTING.md
