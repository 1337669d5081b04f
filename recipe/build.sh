set -euo pipefail

# MESON_ARGS names the cross file, if there is one. meson-python sets the build type by itself.
options=(-Csetup-args=-Dopenmp=enabled)
for argument in ${MESON_ARGS:-}; do
    [[ $argument == *buildtype* || $argument == release ]] || options+=("-Csetup-args=$argument")
done
"$PYTHON" -m pip install . --no-deps --no-build-isolation "${options[@]}"
