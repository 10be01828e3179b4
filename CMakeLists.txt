cmake_minimum_required(VERSION 4.0)
project(regatta VERSION 0.1.0 LANGUAGES C CXX)

option(REGATTA_TESTS "Build the tests" ON)
option(REGATTA_TRAINER "Build the trainer, the one part that needs LibTorch" ON)
set(REGATTA_SANITIZE "" CACHE STRING "A value for -fsanitize, such as thread")
set(REGATTA_PYPI_TORCH "" CACHE PATH "For the wheel: the folder that pip installed torch in")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(REGATTA_LIBEXEC ${PROJECT_BINARY_DIR}/libexec)

# Before glibc 2.34, a second run of CMake would otherwise add -pthread, and so rebuild everything.
set(THREADS_PREFER_PTHREAD_FLAG ON)
# Protobuf and gRPC come before Torch, which would otherwise find Protobuf its own way.
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(zlib-ng CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(ICU REQUIRED COMPONENTS i18n uc)
find_package(OpenSSL REQUIRED)
find_package(SQLite3 REQUIRED)
find_library(HDF5_LIBRARY hdf5 REQUIRED)
find_library(JPEG_LIBRARY turbojpeg REQUIRED)
find_library(LZF_LIBRARY lzf REQUIRED)
find_library(PNG_LIBRARY png16 REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)
if(REGATTA_PYPI_TORCH)
  include(deploy/package/pypi_torch.cmake)
else()
  find_package(Torch CONFIG REQUIRED)
endif()

if(REGATTA_SANITIZE)
  add_compile_options(-fsanitize=${REGATTA_SANITIZE} -fno-sanitize-recover=all -O0 -g1
                      -include ${PROJECT_SOURCE_DIR}/tests/sanitizers/hide.h)
  add_link_options(-fsanitize=${REGATTA_SANITIZE})
  if(REGATTA_SANITIZE MATCHES fuzzer)
    # Later versions of Clang name Abseil's templates otherwise than the GCC that built it.
    add_compile_options(-O1 -fclang-abi-compat=17)
  endif()
  if(REGATTA_SANITIZE STREQUAL thread)
    add_link_options(LINKER:--version-script=${PROJECT_SOURCE_DIR}/tests/sanitizers/private.map)
  endif()
endif()
add_link_options(-Wl,--as-needed)

add_subdirectory(protos)

# Without contraction, aggregation rounds the same way on every processor.
add_compile_options(-Wall -Wextra -Werror -ffp-contract=off)
include_directories(${PROJECT_SOURCE_DIR})

# Parsing gRPC's and LibTorch's headers takes longer than compiling a file of ours, so the files of a
# folder are compiled as one. CMake leaves out any that has options of its own.
function(regatta_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                                             UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

add_subdirectory(common)
add_subdirectory(engine)
add_subdirectory(storage)
add_subdirectory(lighthouse)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_custom_target(programs DEPENDS lighthouse coordinator worker)
add_subdirectory(deploy/package)

if(REGATTA_TESTS)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
