cmake_minimum_required(VERSION 3.19)
project(roadscene VERSION 0.1.0 DESCRIPTION "The C++ client of the roadscene daemon" LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cpp/dependencies.cmake)

add_library(client INTERFACE)
add_library(roadscene::client ALIAS client)
target_compile_features(client INTERFACE cxx_std_17)
target_include_directories(client INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>)
target_link_libraries(client INTERFACE roadscene::zmq nlohmann_json::nlohmann_json)

set(package ${CMAKE_INSTALL_DATADIR}/cmake/roadscene)
write_basic_package_version_file(roadscene-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(DIRECTORY cpp/include/ TYPE INCLUDE)
install(TARGETS client EXPORT roadscene-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT roadscene-targets NAMESPACE roadscene:: DESTINATION ${package})
install(FILES cpp/dependencies.cmake cpp/roadscene-config.cmake ${PROJECT_BINARY_DIR}/roadscene-config-version.cmake
        DESTINATION ${package})

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_subdirectory(cpp/example)
  include(CTest)
  if(BUILD_TESTING)
    add_subdirectory(cpp/tests)
  endif()
endif()
