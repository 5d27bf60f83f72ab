site_name: Shoal
site_description: Reinforcement learning in JAX, from pure building blocks.
strict: true
# So that the site can be read from the disk, with no server.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
hooks: [docs/pages.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.typing]
          options:
            show_source: false
            show_if_no_docstring: true
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            members_order: source
            docstring_options:
              warnings: false
              # A Returns section is one paragraph, whatever its lines and colons.
              returns_multiple_items: false
              returns_named_value: false
# docs/pages.py adds the examples and the API's pages.
nav:
  - index.md
  - tutorial.md
  - coming-from.md
  - Running:
      - training.md
      - long-runs.md
      - scaling.md
      - gpu.md
      - policies.md
      - offline.md
      - search.md
      - studies.md
      - reports.md
  - Parts:
      - agents.md
      - defaults.md
      - networks.md
      - environments.md
      - blocks.md
  - Reference:
      - options.md
      - settings.md
      - glossary.md
      - run-directory.md
      - performance.md
      - build.md
      - changelog.md
