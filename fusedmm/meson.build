install_subdir(
  '.',
  install_dir: py.get_install_dir() / 'fusedmm',
  install_tag: 'python-runtime',
  exclude_directories: [
    '_kernels', '__pycache__', '_bench/__pycache__', '_cli/__pycache__', '_codegen/__pycache__',
    '_cuda/__pycache__', '_graphs/__pycache__', '_planner/__pycache__', '_search/__pycache__',
    'pyg/__pycache__', 'torch/__pycache__',
  ],
  exclude_files: ['meson.build'],
)

subdir('_kernels')
