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

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB headers CONFIGURE_DEPENDS csrc/*.h)

# Headers are <fastclone/batch.h> in the build tree too, so add_subdirectory works alike.
foreach(header IN LISTS headers)
  get_filename_component(name "${header}" NAME)
  configure_file("${header}" "include/fastclone/${name}" COPYONLY)
endforeach()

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
install(FILES ${headers} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/fastclone")
install(FILES
  "${PROJECT_BINARY_DIR}/fastcloneConfig.cmake"
  "${PROJECT_BINARY_DIR}/fastcloneConfigVersion.cmake"
  DESTINATION "${config_dir}")
