# The daemon, the data sources and the mesh's protocol need no LibTorch, so a worker starts in milliseconds.
file(GLOB sources CONFIGURE_DEPENDS
     commands/*.cc daemon/*.cc data/*.cc huggingface/*.cc launch/*.cc mesh/*.cc pretrained/*.cc text/*.cc)
add_library(regatta_worker STATIC ${sources})
regatta_compile_by_folder(regatta_worker)
target_link_libraries(regatta_worker
  PUBLIC regatta_common
  PRIVATE absl::flat_hash_map CURL::libcurl ICU::i18n ICU::uc ${CMAKE_DL_LIBS} ${HDF5_LIBRARY}
          ${JPEG_LIBRARY} ${PNG_LIBRARY})
set_source_files_properties(data/dataset.cc data/images.cc data/tokens.cc
                            PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(data/idx.cc PROPERTIES COMPILE_DEFINITIONS WITH_GZFILEOP)

# With these checks of UBSan's, GCC cannot compile the header of Protobuf's MessageDifferencer.
if(REGATTA_SANITIZE MATCHES undefined)
  set_source_files_properties(daemon/daemon.cc launch/checkpoint_folder.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()

add_executable(worker main.cc)
target_link_libraries(worker PRIVATE regatta_worker)
set_source_files_properties(daemon/training_flags.cc collectives/links.cc
                            PROPERTIES COMPILE_DEFINITIONS REGATTA_CUDA=$<TARGET_EXISTS:torch_cuda>)

if(REGATTA_TRAINER)
  file(GLOB sources CONFIGURE_DEPENDS
       collectives/*.cc models/*.cc personalized/*.cc strategies/*.cc training/*.cc)
  add_library(regatta_training STATIC ${sources})
  regatta_compile_by_folder(regatta_training)
  target_link_libraries(regatta_training PUBLIC regatta_worker torch)
  # at::parallel_for is inline, and without OpenMP it quietly uses one thread.
  set_source_files_properties(models/conv_block.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
  set_source_files_properties(models/dense_block.cc models/dropout.cc
                              PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
  set_source_files_properties(models/conv_kernels.cc models/small_product.cc
                              PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  target_link_options(regatta_training INTERFACE -fopenmp)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT include/gloo/${header}.h
         CONTENT "#include \"worker/collectives/gloo_declarations.h\"\n")
  endforeach()
  target_include_directories(regatta_training PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)

  if(TARGET torch_cuda)
    # These alone need CUDA's headers. They use no generated code, so they compile by themselves.
    file(GLOB sources CONFIGURE_DEPENDS cuda/*.cc)
    add_library(cuda_sources OBJECT ${sources})
    target_link_libraries(cuda_sources PRIVATE torch absl::statusor absl::time)
    target_compile_definitions(cuda_sources PRIVATE USE_C10D_NCCL)
    target_sources(regatta_training PRIVATE $<TARGET_OBJECTS:cuda_sources>)
  endif()

  file(GLOB sources CONFIGURE_DEPENDS trainer/*.cc)
  add_executable(trainer ${sources})
  regatta_compile_by_folder(trainer)
  target_link_libraries(trainer PRIVATE regatta_training)
  set_target_properties(trainer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${REGATTA_LIBEXEC})
  add_dependencies(worker trainer)
endif()
