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
  systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, kernels: neon }
          - { os: ubuntu-24.04-arm, kernels: neon }
          - { os: windows-latest, kernels: avx }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false # tests compare stored files byte for byte
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install ".[test]"
      - run: python -m dunnock info | grep ${{ matrix.kernels }}
      - run: python -m dunnock run HuggingFaceTB/SmolLM2-135M-Instruct "Name a bird." --max-tokens 16
      - run: python -m pytest -n auto -m "not heavy"
