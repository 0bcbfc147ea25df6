name: test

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # The tests compile the kernels, so they need the CUDA build of PyTorch, which is large.
      - name: Make room on the disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1"
