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
  - Home: index.md
  - tutorial.md
  - Keep a job running: [run.md, frameworks.md, watch.md, t5.md]
  - Spot TPUs and pods: [recovery.md, cloud-tpu.md, pods.md]
  - Feed data: [prepare.md, records.md, corpus.md, large-corpora.md, mixture.md, feeding.md, bilm.md]
  - Check before renting: [validate.md]
  - Find out what went wrong: [status.md, troubleshooting.md, codes.md]
  - Reference:
      - api.md
      - robust-tpu run: reference/run.md
      - reference/hangs.md
      - reference/checkpoints.md
      - reference/pods.md
      - robust-tpu prepare: reference/prepare.md
      - reference/data.md
      - reference/checks.md
      - reference/formats.md
      - examples/README.md
  - About: [guarantees.md, benchmarks.md, contributing.md]
