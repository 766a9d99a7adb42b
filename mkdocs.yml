# `mkdocs serve` shows the manual, and `mkdocs build` writes it to build/site. A broken link fails.
site_name: fedssl
site_description: Federated self-supervised learning on PyTorch Lightning
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open from the disk
exclude_docs: hooks/
hooks: [docs/hooks/generated_pages.py, docs/hooks/repository_links.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which the reader's browser would fetch from elsewhere
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - glossary.md
  - Guides for research:
      - guides/runs.md
      - guides/paper.md
      - guides/python.md
      - guides/your-own.md
      - guides/extending.md
      - guides/sweeps.md
      - guides/clients.md
      - guides/devices.md
  - Guides for sites:
      - guides/adapt.md
      - guides/labels.md
      - guides/masks.md
      - guides/defects.md
      - guides/patients.md
      - guides/sites.md
      - guides/site-policy.md
      - guides/networks.md
      - guides/privacy.md
  - Explanations:
      - explanations/round.md
      - explanations/verification.md
      - explanations/classifier.md
      - explanations/tasks.md
      - explanations/deployment.md
      - explanations/privacy.md
      - explanations/gate.md
      - explanations/performance.md
      - architecture.md
  - Reference for running:
      - reference/configs.md
      - reference/flags.md
      - reference/commands.md
      - reference/sweep-files.md
      - reference/devices.md
      - reference/run-folder.md
      - reference/metrics.md
      - changelog.md
  - Reference for training:
      - reference/methods.md
      - reference/algorithms.md
      - reference/encoders.md
      - reference/baselines.md
      - reference/clients.md
  - Reference for data:
      - reference/sources.md
      - reference/labels.md
      - reference/images.md
      - reference/splits.md
  - Reference for sites:
      - reference/kit.md
      - reference/site-policy.md
      - reference/privacy.md
  - Reference for Python:
      - reference/api.md
      - reference/hooks.md
      - reference/subclassing.md
  - Results:
      - results.md
      - results/methods.md
      - results/few-labels.md
      - results/deployment.md
      - speed.md
