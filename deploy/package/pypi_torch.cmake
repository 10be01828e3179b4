# The targets `torch` and `torch_cuda` for PyPI's torch, installed with its dependencies in the folder
# REGATTA_PYPI_TORCH. Its own CMake files would ask for a whole CUDA toolkit.
option(REGATTA_PYPI_CUDA "Build the trainer for GPUs too" ON)
set(site ${REGATTA_PYPI_TORCH})

# The other folders there hold an old Protobuf and the like, which would hide ours.
set(headers ${PROJECT_BINARY_DIR}/torch_include)
file(MAKE_DIRECTORY ${headers})
foreach(folder ATen c10 caffe2 fmt torch)
  file(CREATE_LINK ${site}/torch/include/${folder} ${headers}/${folder} SYMBOLIC)
endforeach()

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE ${headers} ${headers}/torch/csrc/api/include)
target_compile_definitions(torch INTERFACE USE_C10D_GLOO USE_DISTRIBUTED)
target_link_libraries(torch INTERFACE ${site}/torch/lib/libtorch_cpu.so ${site}/torch/lib/libc10.so)

if(REGATTA_PYPI_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  # Only the sources in worker/native/cuda/ use this, so the others are the same with and without CUDA.
  add_library(torch_cuda INTERFACE IMPORTED)
  foreach(library cublas cusolver cusparse nccl)
    target_include_directories(torch_cuda INTERFACE ${site}/nvidia/${library}/include)
  endforeach()
  # Loading the library is what registers its operators.
  target_link_libraries(torch_cuda INTERFACE
    "-Wl,--push-state,--no-as-needed,${site}/torch/lib/libtorch_cuda.so,--pop-state"
    ${site}/torch/lib/libc10_cuda.so CUDA::cudart)
endif()
