setlocal EnableDelayedExpansion
set "options=-Csetup-args=-Dopenmp=enabled"
if defined MESON_ARGS set "options=!options! -Csetup-args=!MESON_ARGS: = -Csetup-args=!"
"%PYTHON%" -m pip install . --no-deps --no-build-isolation !options!
if errorlevel 1 exit 1
