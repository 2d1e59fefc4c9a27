# A job for GitHub Actions. Copy it to .github/workflows, and gate.sh to ci/.
# The runner needs a GPU of its own, and tunebench on its PATH. A self-hosted runner runs a pull
# request's code, so keep it from those of strangers.
name: Speed
on: pull_request
permissions:
  contents: read
jobs:
  compare:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          lfs: true
      - run: ci/gate.sh "$BASE" tunebench.yaml --threshold 5 >> "$GITHUB_STEP_SUMMARY"
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
