# What the wheel's build adds to environment.yml. It leaves out that file's LibTorch, for PyPI's torch.
name: regatta
channels:
  - conda-forge
dependencies:
  - sysroot_linux-64=2.28  # The oldest glibc that the wheel runs on.
  - cuda-version=12.8  # That of the torch which the extra `builtin` pins in pyproject.toml.
  - cuda-nvcc
  - cuda-cudart-dev
  - python=3.12
  - rsync
  - uv
