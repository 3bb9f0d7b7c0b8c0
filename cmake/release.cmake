# The first cache of `make package`. sm_120 needs CUDA 12.8 or later.
set(PENSTOCK_GPU cuda CACHE STRING "")
set(PENSTOCK_CUDA_ARCHITECTURES "80;86;89;90a;120" CACHE STRING "")
