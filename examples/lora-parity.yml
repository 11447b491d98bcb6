# Every week: measures the releases that have come out, publishes the page and its feed, and fails on a new break.
# Copy it to .github/workflows/, and set Settings > Pages > Source to "GitHub Actions".
# The spec names its releases as ranges, such as `vllm: ">=0.32"`. The site is kept on the branch BRANCH.
name: LoRA parity

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

env:
  SPEC: matrix.yaml
  BRANCH: lora-parity-site
  # What pip installs: the git+https address of the copy of lora-parity that you use, with its @commit.
  TOOL: ${{ vars.LORA_PARITY_SOURCE }}

permissions: {}

concurrency:
  group: lora-parity

jobs:
  # This job runs the engines' code, so it may write nothing.
  watch:
    # Each torch takes 5 GB. For a GPU, name a runner of your own.
    runs-on: ubuntu-latest
    permissions:
      contents: read
    outputs:
      code: ${{ steps.watch.outputs.code }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "${TOOL:?Set the repository variable LORA_PARITY_SOURCE}"
      # With these, the reference is not run again for each new release.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/lora-parity/records
            ~/.cache/lora-parity/kernels
          key: lora-parity-${{ github.run_id }}
          restore-keys: lora-parity-

      - name: Measure what the site lacks
        id: watch
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          site="$RUNNER_TEMP/site"
          mkdir "$site"
          if git rev-parse --quiet --verify "origin/$BRANCH" > /dev/null; then
            git archive "origin/$BRANCH" | tar -x -C "$site"
          fi
          # It is stopped before the job's time is up. What it has measured is published, and next week's run goes on.
          # Without --redact, the site shows your prompts and their answers, and each break's repro.
          timeout 5h lora-parity watch "$SPEC" --out "$site" --redact --strict --runtime venv --cache-limit 12GB \
            >> "$GITHUB_STEP_SUMMARY" || code=$?
          echo "code=${code:-0}" >> "$GITHUB_OUTPUT"
          test -f "$site/matrix.json"
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: ${{ runner.temp }}/site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: ${{ runner.temp }}/site

  publish:
    needs: watch
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v4
        with:
          name: site
          path: ${{ runner.temp }}/site
      - name: Keep the site for the next run
        id: keep
        run: |
          export GIT_INDEX_FILE="$RUNNER_TEMP/index"
          git --work-tree="$RUNNER_TEMP/site" add --all --force
          parent=()
          if git rev-parse --quiet --verify "origin/$BRANCH" > /dev/null; then
            parent=(-p "origin/$BRANCH")
          fi
          author=(-c user.name=lora-parity -c user.email=lora-parity@example.invalid)
          commit=$(git "${author[@]}" commit-tree "${parent[@]}" -m "Update the site" "$(git write-tree)")
          git push origin "$commit:refs/heads/$BRANCH"
      - id: deploy
        uses: actions/deploy-pages@v4
      - name: Fail on a new break, or if the work is not done
        if: needs.watch.outputs.code != '0'
        env:
          CODE: ${{ needs.watch.outputs.code }}
        run: |
          if [ "$CODE" = 1 ]; then
            echo "::error::A new release has broken something. The feed and this run's summary say what."
          else
            echo "::error::lora-parity watch ended with $CODE. The next run goes on from where it was."
          fi
          exit 1
