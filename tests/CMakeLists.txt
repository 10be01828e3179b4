find_package(GTest CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(fake_cuda_driver MODULE worker/fakes/cuda_driver.cc)

file(GLOB sources CONFIGURE_DEPENDS
     common/*.cc coordinator/*.cc fuzz/*.cc lighthouse/*.cc simulation/*.cc worker/*.cc)
add_executable(unit_tests ${sources})
regatta_compile_by_folder(unit_tests)
target_link_libraries(unit_tests PRIVATE regatta_coordinator regatta_worker GTest::gmock_main)
target_compile_definitions(unit_tests PRIVATE FAKE_CUDA_DRIVER="$<TARGET_FILE:fake_cuda_driver>")
add_dependencies(unit_tests fake_cuda_driver)

# Every build compiles and lints it, but only Clang can link it.
add_library(fuzz_entry OBJECT fuzz/program/main.cc)
target_link_libraries(fuzz_entry PUBLIC regatta_worker)
if(REGATTA_SANITIZE MATCHES fuzzer)
  # Only what the parsers need, which halves the build.
  file(GLOB parsers ../common/job/*.cc ../common/json/*.cc ../common/tensor/*.cc)
  foreach(name common/base/file common/base/random common/base/text common/numeric/codec
               worker/data/cells worker/data/csv_source worker/data/dataset worker/data/idx worker/data/partition worker/data/table_survey
               worker/text/csv worker/text/text_file worker/text/unicode)
    list(APPEND parsers ../${name}.cc)
  endforeach()
  add_executable(fuzz fuzz/program/main.cc fuzz/targets.cc ${parsers})
  target_compile_definitions(fuzz PRIVATE WITH_GZFILEOP)
  target_link_libraries(fuzz PRIVATE regatta_protos absl::absl_check absl::statusor ICU::i18n ICU::uc zlib-ng::zlib)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

if(REGATTA_TRAINER)
  file(GLOB sources CONFIGURE_DEPENDS worker/training/*.cc)
  add_executable(training_tests ${sources})
  regatta_compile_by_folder(training_tests)
  target_link_libraries(training_tests PRIVATE regatta_lighthouse regatta_training GTest::gmock_main)

  add_executable(model_probe worker/probe/main.cc)
  target_link_libraries(model_probe PRIVATE regatta_training)
  target_compile_definitions(model_probe PRIVATE REGATTA_CUDA=$<TARGET_EXISTS:torch_cuda>)
endif()
