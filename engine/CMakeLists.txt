# A worker's side of the protocols, for whoever owns the training loop. It needs no LibTorch.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(regatta_engine STATIC ${sources})
regatta_compile_by_folder(regatta_engine)
target_link_libraries(regatta_engine PUBLIC regatta_common PRIVATE regatta_storage OpenSSL::Crypto)
set_source_files_properties(hub/compression.cc mesh/outer_steps.cc site/site_changes.cc
                            PROPERTIES COMPILE_OPTIONS -O3)

# With these checks of UBSan's, GCC cannot compile the header of Protobuf's MessageDifferencer.
if(REGATTA_SANITIZE MATCHES undefined)
  set_source_files_properties(agent/agent.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()
