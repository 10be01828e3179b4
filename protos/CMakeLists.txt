file(GLOB_RECURSE schemas CONFIGURE_DEPENDS *.proto)
set(services regatta/v1/coordinator.proto regatta/v1/hub.proto regatta/v1/lighthouse.proto
             regatta/v1/mesh.proto regatta/internal/peer.proto
             grpc/health/v1/health.proto torchft/lighthouse.proto)

add_library(regatta_protos STATIC request_limits.cc)
protobuf_generate(TARGET regatta_protos PROTOS ${schemas} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
protobuf_generate(TARGET regatta_protos PROTOS ${services} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR}
                  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
                  PLUGIN "protoc-gen-grpc=\$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
                  PLUGIN_OPTIONS additional_header_includes=protos/request_limits.h)
target_include_directories(regatta_protos SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(regatta_protos PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(regatta_protos PUBLIC protobuf::libprotobuf gRPC::grpc++)

# Most of a generated file's time goes into the libraries' headers. So the services are compiled as
# one unit. The messages cannot be, as their private names clash, and share a precompiled header.
get_target_property(stubs regatta_protos SOURCES)
list(FILTER stubs INCLUDE REGEX "\\.grpc\\.pb\\.cc$")
set_target_properties(regatta_protos PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                                                UNITY_BUILD_RELOCATABLE ON)
set_source_files_properties(${stubs} PROPERTIES UNITY_GROUP services)
# clang-tidy reads this file, and cannot use GCC's precompiled header.
set_source_files_properties(request_limits.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(regatta_protos PRIVATE
  <google/protobuf/descriptor.h> <google/protobuf/duration.pb.h>
  <google/protobuf/generated_message_tctable_impl.h> <google/protobuf/map_field.h>
  <google/protobuf/reflection_ops.h> <google/protobuf/struct.pb.h>
  <google/protobuf/timestamp.pb.h> <google/protobuf/wire_format.h>)
