# What it takes to build and run the three programs. `./dev` installs it.
name: regatta
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cpu_mkl*
  - libgrpc=1.80
  - libprotobuf=6.33
  - libabseil=20260107
  - prometheus-cpp=1.3
  - nlohmann_json=3.12
  - libsqlite=3
  - cli11=2.7
  - cpp-httplib=0.43
  - libcurl=8
  - openssl=3
  - zlib-ng=2
  - libzip=1
  - eigen=5
  - icu=78
  - hdf5=2
  - liblzf=3.6
  - libjpeg-turbo=3
  - libpng=1.6
  - gtest=1.18
  - gxx=14
  - cmake=4
  - ninja=1.13
  - ccache=4
  - mold=2.40
