schema_version: 1

context:
  version: "0.1.0"

package:
  name: fusedmm
  version: ${{ version }}

source:
  path: ..

build:
  number: 0
  skip: win
  script: ${{ PYTHON }} -m pip install . --no-deps --no-build-isolation -Csetup-args=-Dopenmp=enabled
  python:
    entry_points:
      - fusedmm = fusedmm._cli:main

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ stdlib("c") }}
    - ninja
    - pkg-config
    - if: linux
      then: libgomp
      else: llvm-openmp
  host:
    - python
    - pip
    - meson-python >=0.18
    - meson >=1.4
    - cython >=3.1
    - numpy >=2.0
    - if: linux
      then: libgomp
      else: llvm-openmp
  run:
    - python
    - numpy >=1.26.4
    - scipy >=1.12.0
    - threadpoolctl >=3.1
    - pandas >=2.2.2
    - platformdirs >=3.0
    - tqdm >=4.66

tests:
  - python:
      imports:
        - fusedmm
      pip_check: true
  - script:
      - fusedmm demo
      - pytest -q tests/kernels/test_reference.py tests/core/test_threads.py tests/api/test_plan.py tests/cli/test_command.py
    files:
      source:
        - tests/
        - pyproject.toml
    requirements:
      run:
        - pytest
        - hypothesis
        - ml_dtypes

about:
  summary: Fused sparse kernels for graph embedding, graph neural networks and sparse linear algebra
  license: BSD-3-Clause
  license_file: LICENSE
