# Installs `program` in `folder`, and in lib/ the `modules` and all that they need of `environment`.
# Libraries whose names match one of `not_ours` are left out.
if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()
set(prefix "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
get_filename_component(name "${program}" NAME)
file(INSTALL "${program}" DESTINATION "${CMAKE_INSTALL_PREFIX}/${folder}" TYPE PROGRAM)
# The environment's compiler always puts its own folder there.
file(RPATH_SET FILE "${prefix}/${folder}/${name}" NEW_RPATH "${rpath}")

set(CMAKE_OBJDUMP "${environment}/bin/x86_64-conda-linux-gnu-objdump")
# The GPU's driver is the system's, and need not be here.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" MODULES ${modules}
     PRE_EXCLUDE_REGEXES "^libcuda\\.so" "^libnvidia-" ${not_ours}
     RESOLVED_DEPENDENCIES_VAR libraries CONFLICTING_DEPENDENCIES_PREFIX twice)
foreach(file IN LISTS twice_FILENAMES)
  list(APPEND libraries ${twice_${file}})
endforeach()

file(REAL_PATH "${environment}" own)
foreach(library IN LISTS libraries modules)
  file(REAL_PATH "${library}" real)
  cmake_path(IS_PREFIX own "${real}" is_own)
  if(NOT is_own)
    continue()
  endif()
  file(INSTALL "${real}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib" TYPE PROGRAM MESSAGE_NEVER)
  # Two names for one file must stay one library, as OpenMP's do.
  get_filename_component(wanted "${library}" NAME)
  get_filename_component(actual "${real}" NAME)
  if(NOT wanted STREQUAL actual)
    file(CREATE_LINK "${actual}" "${prefix}/lib/${wanted}" SYMBOLIC)
  endif()
endforeach()
