"""The CPU back end, which starts at backend.py.

forward.py, gradients.py and ``spgemm`` have a launcher for each prebuilt kernel. products.py picks
the kernel for ``A @ X``, and aggregation.py the variant of the five stages. launch.py takes
one to the driver, through a plan's format if it has one. candidates.py lists those formats. An
operation with no prebuilt kernel is compiled by ``codegen``. written.py runs a language model's.
any_layout.py multiplies by dense operands that are not to be copied.
"""
