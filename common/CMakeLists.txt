file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(regatta_common STATIC ${sources})
regatta_compile_by_folder(regatta_common)
target_compile_definitions(regatta_common PUBLIC REGATTA_VERSION="${PROJECT_VERSION}")
target_link_libraries(regatta_common
  PUBLIC regatta_protos absl::absl_check absl::cleanup absl::log_initialize absl::statusor
         absl::str_format absl::time nlohmann_json::nlohmann_json prometheus-cpp::core zlib-ng::zlib
  PRIVATE absl::crc32c CLI11::CLI11 gRPC::grpc++_reflection ICU::uc OpenSSL::SSL ${ZIP_LIBRARY})
# Only this file includes cpp-httplib, which is large.
set_source_files_properties(rpc/http_server.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# These loops run over every value of a model.
set_source_files_properties(tensor/dtype.cc numeric/codec.cc numeric/outer_optimizer.cc privacy/masks.cc
                            PROPERTIES COMPILE_OPTIONS -O3)
