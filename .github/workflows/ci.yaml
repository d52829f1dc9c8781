name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  sandbox:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.34", "1.35", "1.36", "1.37"]
    env:
      SANDBOX_KUBERNETES: ${{ matrix.kubernetes }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # Each release's unit tests run on the new code.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
  kind:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.34.11", "1.35.8", "1.36.4", "1.37.0"]  # Built for the kind below.
        gate: ["false", "true"]
        exclude:  # DRANodeAllocatableResources exists from 1.36.
          - {kubernetes: "1.34.11", gate: "true"}
          - {kubernetes: "1.35.8", gate: "true"}
    env:
      KIND_KUBERNETES: ${{ matrix.kubernetes }}
      KIND_GATE: ${{ matrix.gate }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: helm/kind-action@v1
        with:
          version: v0.33.0
          install_only: true
      - run: make test-kind
