name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/pip
            ~/.cache/huggingface
          key: ${{ runner.os }}-${{ hashFiles('pyproject.toml') }}
      - run: bash .ci/run
        env:
          # A cached llama.cpp wheel must also run on the next runner's CPU.
          SKBUILD_CMAKE_DEFINE: GGML_NATIVE=OFF
