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
  python:
    entry_points:
      - fusedmm = fusedmm._cli:main

requirements:
  build:
    # MSVC lacks the vector extension that the kernels are written in.
    - if: win
      then:
        - ${{ compiler("m2w64_c") }}
        - ${{ stdlib("m2w64_c") }}
      else:
        - ${{ compiler("c") }}
        - ${{ stdlib("c") }}
    - ninja
    - pkg-config
    - if: osx
      then: llvm-openmp
      else: libgomp
    - if: build_platform != target_platform
      then:
        - python
        - cross-python_${{ target_platform }}
        - meson-python >=0.18
        - cython >=3.1
        - numpy
  host:
    - python
    - pip
    - meson-python >=0.18
    - meson >=1.4
    - cython >=3.1
    - numpy
    - if: osx
      then: llvm-openmp
      else: libgomp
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
  description: |
    Call it like scipy.sparse. It runs vectorised on every core, and never stores a message per edge.
  license: BSD-3-Clause
  license_file: LICENSE
