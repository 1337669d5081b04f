# For local builds. On conda-forge its global pinning supplies these.
python:
  - "3.12"
c_stdlib:
  - if: linux
    then: sysroot
    else: macosx_deployment_target
c_stdlib_version:
  - if: linux
    then: "2.17"
    else: "11.0"
