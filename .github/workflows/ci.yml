name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2022, macos-14]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build with MinGW, and put its DLLs in the wheel
        if: runner.os == 'Windows'
        env:
          CC: gcc
        run: |
          pip install delvewheel
          pip wheel . --no-deps --wheel-dir build/unrepaired -Csetup-args=-Dopenmp=enabled
          delvewheel repair --wheel-dir dist build/unrepaired/*.whl
      - name: Build with Apple's Clang and Homebrew's OpenMP
        if: runner.os == 'macOS'
        run: |
          brew install libomp
          omp=$(brew --prefix libomp)
          CFLAGS="-I$omp/include" LDFLAGS="-L$omp/lib" \
            pip wheel . --no-deps --wheel-dir dist -Csetup-args=-Dopenmp=enabled
      - name: Test the wheel
        working-directory: tests
        run: |
          pip install "$(echo ../dist/*.whl)[test]"
          fusedmm demo
          pytest -q -n auto
