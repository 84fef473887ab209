name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run

  ends-of-the-range:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        torch: ["2.11.0", "2.16.*"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: tests/install_check.sh '${{ matrix.torch }}' "$RUNNER_TEMP/check"
