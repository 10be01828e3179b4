# `cmake --install`: a folder that runs wherever it is moved, with every library but the system's.
set(lib ${CMAKE_PREFIX_PATH}/lib)
# LibTorch's libraries open these by name, as they need them.
file(GLOB opened_later
     ${lib}/libmkl_def.so.* ${lib}/libmkl_mc3.so.* ${lib}/libmkl_avx*.so.* ${lib}/libmkl_vml_*.so.*
     ${lib}/libcudnn*.so.? ${lib}/libnvrtc*.so.* ${lib}/libcaffe2_nvrtc.so ${lib}/libtorch_cuda_linalg.so)

# The wheel has this folder as site-packages/regatta/_native, and leaves PyTorch and CUDA to pip.
if(REGATTA_PYPI_TORCH)
  set(trainer_rpath ":$ORIGIN/../../../torch/lib:$ORIGIN/../../../nvidia/cuda_runtime/lib")
  set(not_ours "^libtorch;^libc10;^libcudart;^libgomp")
endif()

function(regatta_install target folder component)
  install(CODE "
    set(program \"$<TARGET_FILE:${target}>\")
    set(folder ${folder})
    set(environment \"${CMAKE_PREFIX_PATH}\")
    set(rpath \"$ORIGIN/../lib${${target}_rpath}\")
    set(not_ours \"${not_ours}\")
    set(modules \"${ARGN}\")
    include(\"${CMAKE_CURRENT_SOURCE_DIR}/install_program.cmake\")" COMPONENT ${component})
endfunction()

regatta_install(coordinator bin server)
regatta_install(lighthouse bin server)
regatta_install(worker bin worker)
if(REGATTA_TRAINER)
  regatta_install(trainer libexec worker ${opened_later})
endif()
foreach(folder deploy docs examples protos)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder} DESTINATION share/regatta COMPONENT share
          PATTERN package EXCLUDE)
endforeach()
install(FILES ${PROJECT_SOURCE_DIR}/CHANGELOG.md ${PROJECT_SOURCE_DIR}/README.md
        DESTINATION share/regatta COMPONENT share)
