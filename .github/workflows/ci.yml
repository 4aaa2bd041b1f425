name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Each command runs alone, in a fresh clone.
  check:
    name: ${{ matrix.command }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: make demo }
          - { python: "3.11", command: make lint }
          - { python: "3.11", command: make light }
          - { python: "3.11", command: make test }
          - { python: "3.13", command: make test }
          - { python: "3.12", command: make floors }
    env:
      # A second copy of PyTorch's CUDA libraries could fill the disk.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  # These two jobs have never run, since the project is developed on Linux only.
  # Each trains the demo, shares it, and uses the copy in the light install.
  other-systems:
    name: train and hand over on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - run: python tests/light_install.py
