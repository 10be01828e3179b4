# Added to environment.yml for tests, benchmarks and linters. PyTorch is the tests' oracle.
name: regatta
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - torchvision
  - transformers
  - safetensors
  - grpcio=1.80
  - protobuf
  - grpcurl
  - jq
  - go-nocgo=1.26
  - pytest
  - pytest-timeout
  - pytest-xdist
  - pyyaml
  - pandas
  - pip
  - opentelemetry-exporter-otlp-proto-http  # These two are for torchft.
  - opentelemetry-sdk
  - clang-tools=22
  - clang-22  # For the built-in headers that clang-tidy needs.
  - ruff
  - mypy
  - types-protobuf
  - hatchling  # For the types in the Python package's build hook.
  - buf
  - shellcheck
