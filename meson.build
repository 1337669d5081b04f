project(
  'fusedmm', 'c', 'cython',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.4.0',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')
if cc.get_argument_syntax() != 'gcc'
  error('fusedmm needs GCC or Clang: its kernels use their vector extension')
endif

subdir('fusedmm')
