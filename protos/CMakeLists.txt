file(GLOB_RECURSE schemas CONFIGURE_DEPENDS *.proto)
set(services regatta/v1/coordinator.proto regatta/v1/hub.proto regatta/v1/lighthouse.proto
             regatta/v1/mesh.proto regatta/internal/peer.proto
             grpc/health/v1/health.proto torchft/lighthouse.proto)

add_library(regatta_protos STATIC)
protobuf_generate(TARGET regatta_protos PROTOS ${schemas} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
protobuf_generate(TARGET regatta_protos PROTOS ${services} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR}
                  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
                  PLUGIN "protoc-gen-grpc=\$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_include_directories(regatta_protos SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(regatta_protos PUBLIC protobuf::libprotobuf gRPC::grpc++)
