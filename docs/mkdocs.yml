site_name: lora-parity
# The manual starts at the README, and links to examples, results and code.
docs_dir: ..
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
exclude_docs: |
  __pycache__/
  /results/scratch/
  /lora-parity-results/
  /tests/samples/
  /matrix/specs/embedded/*/
validation:
  nav: {omitted_files: ignore}
  links: {anchors: warn, unrecognized_links: warn, absolute_links: warn}
nav:
  - Start: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/guides/before-you-ship.md
      - docs/guides/after-an-upgrade.md
      - docs/guides/gguf.md
      - docs/guides/ci.md
      - docs/guides/publish-a-table.md
  - Your server:
      - docs/check.md
      - docs/serve-forms.md
      - docs/gguf.md
      - docs/qlora.md
      - docs/images.md
      - docs/swaps.md
      - docs/repair.md
  - Your matrix:
      - docs/spec.md
      - docs/checks.md
      - docs/searches.md
      - docs/reports.md
  - Your machine:
      - docs/engines.md
      - docs/cpu.md
      - docs/miniatures.md
      - docs/scaling.md
  - Reference:
      - docs/terms.md
      - docs/reference/commands.md
      - docs/reference/spec.md
      - docs/reference/causes.md
      - docs/reference/matrix-json.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
