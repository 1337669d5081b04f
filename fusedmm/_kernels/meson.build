package = 'fusedmm/_kernels'
py.install_sources(
  '__init__.py', '_driver.pyi', '_runtime.pyi', '_slices.pyi', '_sort.pyi',
  '_spgemm.pyi', '_stages.pyi', '_structure.pyi', '_types.pyi',
  'graph/__init__.py', 'graph/communities.pyi',
  'graph/edges.pyi', 'graph/multilevel.pyi', 'graph/sampling.pyi', 'graph/training.pyi',
  'graph/fields.pyi', 'graph/negatives.pyi',
  subdir: package, preserve_path: true,
)
# Generated stages include these.
py.install_sources(
  'edge_stages.h', 'simd/vector.h', 'simd/vector_math.h', 'simd/vector_memory.h',
  'simd/vector_narrow.h',
  subdir: package, preserve_path: true,
)

cython_args = [
  '-3',
  '-X', 'boundscheck=False,wraparound=False,cdivision=True,initializedcheck=False',
  '-X', 'freethreading_compatible=True',
]

avx2 = ['-mavx2', '-mfma', '-mf16c']
isa_args = {
  'baseline': ['-DFM_VECTOR_BYTES=16'],
  'avx2': ['-DFM_VECTOR_BYTES=32', avx2],
  'avx512': ['-DFM_VECTOR_BYTES=64', avx2, '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
}
if host_machine.system() == 'windows' and cc.get_id() == 'gcc'
  # MinGW's GCC does not align the stack for the spills of AVX.
  isa_args += {
    'avx2': [isa_args['avx2'], '-Wa,-muse-unaligned-vector-move'],
    'avx512': [isa_args['avx512'], '-Wa,-muse-unaligned-vector-move'],
  }
endif
instruction_sets = host_machine.cpu_family() == 'x86_64' ? get_option('x86_sets') : ['baseline']

inlining_args = [
  # Kernels are specialised by inlining with constant arguments, then unrolling.
  '-DCYTHON_INLINE=inline __attribute__((always_inline, unused))',
  # Only an explicit fma fuses, so that every path through a kernel rounds alike.
  '-ffp-contract=off',
]
if get_option('optimization') == '3'
  inlining_args += '-O3'  # again, to come after a distribution's CFLAGS
endif
if cc.get_id() == 'gcc'
  inlining_args += '-fno-inline-functions-called-once'  # in one huge function, hot loops spill
endif

# C's own complex product calls a function to recover infinities. NumPy's and SciPy's do not.
complex_args = '-DCYTHON_CCOMPLEX=0'

libm = cc.find_library('m', required: false)
py.extension_module(
  '_runtime', '_runtime.pyx',
  cython_args: cython_args,
  c_args: '-DFM_BUILT_SETS="@0@"'.format(' '.join(instruction_sets)),
  dependencies: [dependency('openmp', required: get_option('openmp')), libm],
  install: true, subdir: package,
)
py.extension_module(
  '_driver', '_driver.pyx',
  cython_args: cython_args, c_args: '-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION',
  dependencies: [dependency('numpy'), libm],
  install: true, subdir: package,
)
foreach name : ['_slices', '_sort', '_spgemm', '_structure']
  py.extension_module(
    name, name + '.pyx',
    cython_args: cython_args, c_args: name == '_spgemm' ? [inlining_args, complex_args] : [],
    install: true, subdir: package,
  )
endforeach
foreach name : [
  'communities', 'edges', 'fields', 'multilevel', 'negatives', 'sampling', 'training',
]
  py.extension_module(
    name, f'graph/@name@.pyx',
    cython_args: cython_args, dependencies: libm,
    install: true, subdir: package / 'graph',
  )
endforeach

# One source becomes a module per instruction set and element type. Only a module that the
# processor can run is ever loaded, so even its initialisation may use the wide instructions.
cythonize = [meson.get_compiler('cython').cmd_array(), '-M', cython_args, '@INPUT@', '-o', '@OUTPUT@']
stages_c = custom_target(
  input: '_stages.pyx', output: '_stages.c', depfile: '_stages.c.dep', command: cythonize,
)
foreach module : ['_diagonals', '_products']
  source = custom_target(
    input: f'@module@.pyx', output: f'@module@.c', depfile: f'@module@.c.dep', command: cythonize,
  )
  foreach isa : instruction_sets
    py.extension_module(
      f'@module@_@isa@', source,
      c_args: [
        inlining_args, complex_args, isa_args[isa], f'-DPyInit_@module@=PyInit_@module@_@isa@',
      ],
      install: true, subdir: package,
    )
  endforeach
endforeach

stages_args = [inlining_args, '-fno-math-errno']
if cc.get_id() == 'gcc'
  stages_args += ['--param=max-completely-peeled-insns=2000', '-fno-unswitch-loops']
  stages_args += '--param=ggc-min-heapsize=600000'  # in kB; collecting garbage slows the build
else
  stages_args += ['-mllvm', '-unroll-threshold=2000']
endif

foreach isa : instruction_sets
  foreach element : ['float32', 'float64', 'float16', 'bfloat16', 'widened']
    name = f'_stages_@isa@_@element@'
    py.extension_module(
      name, stages_c,
      c_args: [
        stages_args, isa_args[isa], '-DFM_ELEMENT=FM_' + element.to_upper(),
        f'-DPyInit__stages=PyInit_@name@',
      ],
      install: true, subdir: package,
    )
  endforeach
endforeach

vectorised = {'factors': ['float32', 'float64'], 'forces': ['float32'], 'neighbours': ['float32']}
foreach module, elements : vectorised
  source = custom_target(
    input: f'graph/@module@.pyx', output: f'@module@.c', depfile: f'@module@.c.dep',
    command: cythonize,
  )
  foreach isa : instruction_sets
    foreach element : elements
      name = f'@module@_@isa@_@element@'
      py.extension_module(
        name, source,
        c_args: [
          inlining_args, '-fno-math-errno', isa_args[isa], '-DFM_ELEMENT=FM_' + element.to_upper(),
          f'-DPyInit_@module@=PyInit_@name@',
        ],
        install: true, subdir: package / 'graph',
      )
    endforeach
  endforeach
endforeach
