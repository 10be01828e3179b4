# The daemon, a script's host and the data sources need no LibTorch, so a worker starts in
# milliseconds.
file(GLOB sources CONFIGURE_DEPENDS
     daemon/*.cc host/*.cc launch/*.cc native/check/*.cc native/commands/*.cc native/data/*.cc
     native/huggingface/*.cc native/pretrained/*.cc native/text/*.cc)
add_library(regatta_worker STATIC ${sources})
regatta_compile_by_folder(regatta_worker)
target_link_libraries(regatta_worker
  PUBLIC regatta_engine regatta_storage
  PRIVATE absl::flat_hash_map CURL::libcurl ICU::i18n ICU::uc ${CMAKE_DL_LIBS} ${HDF5_LIBRARY}
          ${JPEG_LIBRARY} ${LZF_LIBRARY} ${PNG_LIBRARY})
set_source_files_properties(native/data/dataset.cc native/data/images.cc native/data/token_file.cc
                            PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(native/data/idx.cc PROPERTIES COMPILE_DEFINITIONS WITH_GZFILEOP)

# With these checks of UBSan's, GCC cannot compile the header of Protobuf's MessageDifferencer.
if(REGATTA_SANITIZE MATCHES undefined)
  set_source_files_properties(launch/checkpoint_identity.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()

# This flag is confined to one file, so that the tests can link a worker that believes it has CUDA.
set_source_files_properties(daemon/build.cc
                            PROPERTIES COMPILE_DEFINITIONS REGATTA_CUDA=$<TARGET_EXISTS:torch_cuda>)

add_library(worker_main OBJECT main.cc)
target_link_libraries(worker_main PUBLIC regatta_worker)
add_executable(worker)
target_link_libraries(worker PRIVATE worker_main)

if(REGATTA_TRAINER)
  file(GLOB sources CONFIGURE_DEPENDS
       native/collectives/*.cc native/cpu_kernels/*.cc native/models/*.cc native/personalized/*.cc
       native/strategies/*.cc native/training/*.cc)
  add_library(regatta_training STATIC ${sources})
  regatta_compile_by_folder(regatta_training)
  target_link_libraries(regatta_training PUBLIC regatta_worker torch)
  # at::parallel_for is inline, and without OpenMP it quietly uses one thread.
  set_source_files_properties(native/models/conv_block.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
  set_source_files_properties(native/models/dense_block.cc native/models/dropout.cc
                              PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
  set_source_files_properties(native/cpu_kernels/conv_kernels.cc native/cpu_kernels/small_product.cc
                              PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  target_link_options(regatta_training INTERFACE -fopenmp)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT include/gloo/${header}.h
         CONTENT "#include \"worker/native/collectives/gloo_declarations.h\"\n")
  endforeach()
  target_include_directories(regatta_training PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)

  # The fused operators run only on a GPU, or on the tests' emulator of one.
  file(GLOB sources CONFIGURE_DEPENDS native/cuda/fused/*.cc)
  add_library(regatta_fused OBJECT ${sources})
  regatta_compile_by_folder(regatta_fused)
  target_link_libraries(regatta_fused PRIVATE torch)

  # regatta_gpu defines BuildsGpu and ConnectWithNccl.
  if(TARGET torch_cuda)
    # Only these sources need CUDA's headers. They use no generated code, so they compile by
    # themselves.
    file(GLOB sources CONFIGURE_DEPENDS native/cuda/*.cc)
    add_library(regatta_gpu OBJECT ${sources})
    regatta_compile_by_folder(regatta_gpu)
    target_link_libraries(regatta_gpu PRIVATE torch torch_cuda absl::statusor absl::time)
    target_compile_definitions(regatta_gpu PRIVATE USE_C10D_NCCL)

    # LibTorch's CMake files turn TORCH_CUDA_ARCH_LIST into the flags for each card.
    file(GLOB sources CONFIGURE_DEPENDS native/cuda/kernels/*.cu)
    add_library(regatta_kernels STATIC ${sources})
    set_target_properties(regatta_kernels PROPERTIES
      CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Shared
      COMPILE_OPTIONS "--extended-lambda;--expt-relaxed-constexpr;-Werror=all-warnings")
    target_link_libraries(regatta_gpu INTERFACE $<TARGET_OBJECTS:regatta_fused> regatta_kernels)
    add_custom_target(cuda_sources DEPENDS regatta_gpu regatta_kernels)
  else()
    add_library(regatta_gpu OBJECT native/no_gpu.cc)
    target_link_libraries(regatta_gpu PRIVATE torch absl::statusor absl::time)
  endif()

  file(GLOB sources CONFIGURE_DEPENDS native/trainer/*.cc)
  add_library(trainer_main OBJECT ${sources})
  regatta_compile_by_folder(trainer_main)
  target_link_libraries(trainer_main PUBLIC regatta_training)
  add_executable(trainer)
  target_link_libraries(trainer PRIVATE trainer_main regatta_gpu)
  set_target_properties(trainer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${REGATTA_LIBEXEC})
  add_dependencies(worker trainer)
endif()

if(REGATTA_SANITIZE MATCHES undefined AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # With these checks GCC cannot compile Abseil's hash maps. ASan still catches a null pointer.
  target_compile_options(regatta_worker PUBLIC
                         -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()
