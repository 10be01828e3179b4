# What `./dev build --cuda` adds to environment.yml, or changes in it. It takes about 6 GB.
name: regatta
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cuda130_mkl*
  - cuda-version=13.0
  - nccl
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - cuda-libraries-dev
