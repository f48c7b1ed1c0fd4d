cmake_minimum_required(VERSION 3.19)
project(weather LANGUAGES CXX)

if(NOT TARGET roadscene::client)
  find_package(roadscene REQUIRED)
endif()

add_executable(weather weather.cpp)
target_link_libraries(weather PRIVATE roadscene::client)
