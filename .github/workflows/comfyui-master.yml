# The tests against ComfyUI's master, to learn of a change before users do. This workflow has never run.
name: ComfyUI master

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          path: quickstep
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          ref: master
          path: ComfyUI
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: git -C ComfyUI log -1
      - run: python run.py test --all --host ../ComfyUI
        working-directory: quickstep
        env:
          PIP_NO_CACHE_DIR: "1"
