site_name: robust_tpu
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false # The site fetches nothing.
  features: [content.code.copy, navigation.sections]
hooks: [tools/docs_site.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Hangs and restarts: [run.md, recovery.md, frameworks.md, watch.md, pods.md, cloud-tpu.md, status.md]
  - Data: [prepare.md, records.md, corpus.md, mixture.md, bilm.md, t5.md]
  - Checks: [validate.md, codes.md]
  - Reference: [api.md, troubleshooting.md, glossary.md, guarantees.md, benchmarks.md, examples/README.md]
  - contributing.md
