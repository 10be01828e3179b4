# Added to environment.yml for `./dev fuzz`: libFuzzer comes only with Clang.
name: regatta
channels:
  - conda-forge
dependencies:
  - clangxx=22
  - compiler-rt=22
