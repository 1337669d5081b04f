# A new folder of Python files goes in this list, or its __pycache__ would be installed.
caches = []
foreach folder : [
  '.', '_api', '_backends', '_backends/cpu', '_backends/cpu/codegen', '_backends/cpu/spgemm',
  '_backends/cuda', '_bench', '_cli', '_core', '_dispatch', '_graphs', '_graphs/embedding',
  '_io', '_ir', '_ops', '_planning', '_tuning', '_tuning/search', 'distributed',
  'estimators', 'pyg', 'pyg/_sampling', 'torch', 'torch/fusion', 'torch/fusion/dynamo',
]
  caches += folder == '.' ? '__pycache__' : folder / '__pycache__'
endforeach

install_subdir(
  '.',
  install_dir: py.get_install_dir() / 'fusedmm',
  install_tag: 'python-runtime',
  exclude_directories: ['_kernels'] + caches,
  exclude_files: ['meson.build'],
)

subdir('_kernels')
