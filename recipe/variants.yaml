# For local builds. On conda-forge its global pinning supplies these.
python:
  - "3.12"
numpy:
  - "2"
c_stdlib:
  - if: linux
    then: sysroot
    else: macosx_deployment_target
c_stdlib_version:
  - if: linux
    then: "2.17"
    else: "11.0"
m2w64_c_compiler:
  - gcc
m2w64_c_stdlib:
  - m2w64-sysroot
m2w64_c_stdlib_version:
  - "12"
