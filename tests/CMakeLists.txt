find_package(GTest CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(fake_cuda_driver MODULE worker/fakes/cuda_driver.cc)
add_library(broken_graphs MODULE worker/fakes/broken_graphs.cc)
add_library(wait_counter MODULE worker/fakes/wait_counter.cc)
target_link_libraries(wait_counter PRIVATE ${CMAKE_DL_LIBS})
add_library(no_locks MODULE worker/fakes/no_locks.cc)
target_link_libraries(no_locks PRIVATE ${CMAKE_DL_LIBS})

# A worker and a trainer that take the CPU for a GPU, laid out as a build is.
add_executable(fake_gpu_worker worker/fakes/cuda_build.cc)
target_link_libraries(fake_gpu_worker PRIVATE worker_main)
set_target_properties(fake_gpu_worker PROPERTIES OUTPUT_NAME worker RUNTIME_OUTPUT_DIRECTORY fake_gpu/bin)

file(GLOB sources CONFIGURE_DEPENDS simulation/*.cc)
add_library(simulation OBJECT ${sources})
regatta_compile_by_folder(simulation)
target_link_libraries(simulation PUBLIC regatta_coordinator regatta_engine GTest::gmock_main)
target_compile_definitions(simulation PRIVATE PLANTED_BUG="$<TARGET_FILE:planted_bug>")

# The same simulation, with one line of the real Replica changed. A unit test expects it to fail.
set(replica ${PROJECT_SOURCE_DIR}/engine/mesh/replica.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${replica})
file(READ ${replica} sound)
set(line "stepped_ |= !tracker_->evaluating();")
string(REPLACE "${line}" "" planted "${sound}")
if(planted STREQUAL sound)
  message(FATAL_ERROR "${replica} no longer has `${line}`. Choose another line for the planted bug.")
endif()
file(CONFIGURE OUTPUT planted/replica.cc CONTENT "@planted@" @ONLY)
add_executable(planted_bug ${CMAKE_CURRENT_BINARY_DIR}/planted/replica.cc)
target_link_libraries(planted_bug PRIVATE simulation)
# The engine has the sound Replica in one object with ProgressTracker. The first definition wins.
target_link_options(planted_bug PRIVATE LINKER:--allow-multiple-definition)

file(GLOB sources CONFIGURE_DEPENDS common/*.cc coordinator/*.cc fuzz/*.cc lighthouse/*.cc worker/*.cc)
add_executable(unit_tests ${sources})
regatta_compile_by_folder(unit_tests)
target_link_libraries(unit_tests PRIVATE simulation regatta_worker GTest::gmock_main)
target_compile_definitions(unit_tests PRIVATE FAKE_CUDA_DRIVER="$<TARGET_FILE:fake_cuda_driver>")
add_dependencies(unit_tests fake_cuda_driver planted_bug)
set_source_files_properties(worker/checkpoint_folder_test.cc
                            PROPERTIES COMPILE_DEFINITIONS FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_executable(data_probe worker/data_probe/main.cc)
target_link_libraries(data_probe PRIVATE regatta_worker)

# Every build compiles and lints it, but only Clang can link it.
add_library(fuzz_entry OBJECT fuzz/program/main.cc)
target_link_libraries(fuzz_entry PUBLIC regatta_worker)
if(REGATTA_SANITIZE MATCHES fuzzer)
  # Only what the parsers need, which halves the build.
  file(GLOB parsers ../common/job/*.cc ../common/json/*.cc ../common/tensor/*.cc)
  file(GLOB tables ../worker/native/data/table_*.cc)
  list(APPEND parsers ${tables})
  foreach(name common/base/decoder common/base/detached_stderr
               common/base/file common/base/random common/base/sha256
               common/base/text common/numeric/codec worker/native/data/cells worker/native/data/class_book
               worker/native/data/csv_source worker/native/data/dataset worker/native/data/holdout worker/native/data/idx
               worker/native/data/images worker/native/data/labels worker/native/data/subset engine/order/samples
               engine/order/test_split worker/native/data/site_floor
               worker/native/data/token_file worker/native/data/vocabulary worker/native/data/watched_files
               common/base/log common/results/module_records worker/native/text/chat worker/native/text/csv
               worker/native/text/documents worker/native/text/json_records
               worker/native/text/text_file worker/native/text/unicode
               worker/native/text/withheld engine/site/policy worker/host/script_data
               common/results/attachments common/results/job_upload common/results/module_file)
    list(APPEND parsers ../${name}.cc)
  endforeach()
  add_executable(fuzz fuzz/program/main.cc fuzz/targets.cc ${parsers})
  regatta_compile_by_folder(fuzz)
  target_compile_definitions(fuzz PRIVATE WITH_GZFILEOP)
  target_link_libraries(fuzz PRIVATE regatta_protos absl::absl_check absl::statusor ICU::i18n ICU::uc
                        OpenSSL::Crypto zlib-ng::zlib ${JPEG_LIBRARY} ${PNG_LIBRARY})
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

if(REGATTA_TRAINER)
  file(GLOB sources CONFIGURE_DEPENDS worker/training/*.cc)
  add_executable(training_tests ${sources})
  regatta_compile_by_folder(training_tests)
  target_link_libraries(training_tests PRIVATE regatta_lighthouse regatta_training regatta_gpu GTest::gmock_main)

  add_executable(model_probe worker/probe/main.cc)
  target_link_libraries(model_probe PRIVATE regatta_training regatta_gpu)

  file(GLOB sources CONFIGURE_DEPENDS worker/fused/*.cc)
  add_executable(fused_tests ${sources})
  regatta_compile_by_folder(fused_tests)
  target_link_libraries(fused_tests PRIVATE regatta_training regatta_gpu GTest::gmock_main)
  if(NOT TARGET torch_cuda)
    target_sources(fused_tests PRIVATE worker/emulator/kernels.cc)
    # The kernels give nvcc pragmas, and read one type through another as CUDA allows. The
    # coroutines jump between stacks.
    set_source_files_properties(worker/emulator/kernels.cc
                                PROPERTIES COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing;-fcf-protection=none")
    target_link_libraries(fused_tests PRIVATE regatta_fused)
  endif()

  add_executable(fake_gpu_trainer worker/fakes/gpu.cc)
  target_link_libraries(fake_gpu_trainer PRIVATE trainer_main)
  set_target_properties(fake_gpu_trainer PROPERTIES OUTPUT_NAME trainer RUNTIME_OUTPUT_DIRECTORY fake_gpu/libexec)
endif()
