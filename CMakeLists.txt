# The Python-free core, as a library for libtorch programs. pip does not use this file.
cmake_minimum_required(VERSION 3.18)

file(STRINGS fastclone/_version.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(fastclone VERSION ${version} LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_package(Torch REQUIRED)
find_package(Threads REQUIRED)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The headers are gathered in the build tree, so add_subdirectory works as an installed copy does.
set(include_dir "${PROJECT_BINARY_DIR}/include/fastclone")
foreach(folder IN ITEMS ops memory cpu device)
  file(GLOB found CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
  list(APPEND sources ${found})
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/csrc" csrc/${folder}/*.h)
  foreach(header IN LISTS headers)
    configure_file("csrc/${header}" "${include_dir}/${header}" COPYONLY)
  endforeach()
endforeach()
# The library's public header.
file(CONFIGURE OUTPUT "${include_dir}/batch.h" CONTENT "#include \"ops/batch.h\"\n")

add_library(fastclone ${sources})
add_library(fastclone::fastclone ALIAS fastclone)
# One unit, because parsing torch's headers is most of the compile time.
set_target_properties(fastclone PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
target_compile_features(fastclone PUBLIC cxx_std_20)
# fastclone/_native/compiler.py gives the reasons for these.
target_compile_options(fastclone PRIVATE
  "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-fno-trapping-math;-ffp-contract=off>")
target_include_directories(fastclone INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(fastclone PUBLIC torch PRIVATE Threads::Threads)

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/fastclone")
configure_package_config_file(cmake/fastcloneConfig.cmake.in fastcloneConfig.cmake
  INSTALL_DESTINATION "${config_dir}")
write_basic_package_version_file(fastcloneConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS fastclone EXPORT fastcloneTargets)
install(EXPORT fastcloneTargets NAMESPACE fastclone:: DESTINATION "${config_dir}")
install(DIRECTORY "${include_dir}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES
  "${PROJECT_BINARY_DIR}/fastcloneConfig.cmake"
  "${PROJECT_BINARY_DIR}/fastcloneConfigVersion.cmake"
  DESTINATION "${config_dir}")
