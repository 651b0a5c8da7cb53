# Cython finds this through sys.path, and the file itself through include_path=[get_include()].
include "include/fastpool.pxd"
