# Runs a spec every week, fails if something has begun to fail, and publishes the page.
# Copy it to .github/workflows/, and set Settings > Pages > Source to "GitHub Actions".
name: LoRA parity

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

env:
  SPEC: matrix.yaml
  # What pip installs: the git+https address of the copy of lora-parity that you use, with its @commit.
  TOOL: ${{ vars.LORA_PARITY_SOURCE }}

permissions: {}

concurrency:
  group: lora-parity

jobs:
  measure:
    # Each torch takes 5 GB. For many of them, or for a GPU, name a runner of your own.
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pages: read
    outputs:
      broke: ${{ steps.report.outputs.broke }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "${TOOL:?Set the repository variable LORA_PARITY_SOURCE}"

      # With the records of earlier runs, only new releases are measured.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/lora-parity/records
            ~/.cache/lora-parity/kernels
          key: lora-parity-${{ github.run_id }}
          restore-keys: lora-parity-
      - name: Run the matrix
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: lora-parity run "$SPEC" --runtime venv --out "$RUNNER_TEMP/now"

      - id: pages
        uses: actions/configure-pages@v5
      - name: Hold it against the published results
        id: report
        env:
          PAGE: ${{ steps.pages.outputs.base_url }}
        run: |
          cd "$RUNNER_TEMP"
          against=()
          case "$(curl --silent --location --retry 3 --output old.json --write-out '%{http_code}' "$PAGE/matrix.json")" in
            200) against=(--against old.json --strict) ;;
            404) echo "Nothing is published yet." ;;
            *) echo "The published results could not be fetched." >&2; exit 1 ;;
          esac
          # Without --redact, the page shows your prompts' answers, and the cases can be downloaded.
          lora-parity report now --out site --redact "${against[@]}" || code=$?
          [ "${code:-0}" -le 1 ] || exit "$code"
          echo "broke=${code:-0}" >> "$GITHUB_OUTPUT"
          cat site/table.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: ${{ runner.temp }}/site

  publish:
    needs: measure
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
      - name: Fail on a new break
        if: needs.measure.outputs.broke == '1'
        run: |
          echo "::error::Something has begun to fail. The page's first findings say what."
          exit 1
