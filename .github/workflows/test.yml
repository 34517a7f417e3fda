# The README's test command on Linux and Windows, without a GPU. This workflow has never run.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch's CUDA libraries
        if: runner.os == 'Linux'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Put the C++ compiler on the path, for Inductor
        if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - run: python run.py test --thorough
        env:
          PIP_NO_CACHE_DIR: "1"
