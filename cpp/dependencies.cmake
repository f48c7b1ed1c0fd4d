find_package(nlohmann_json 3.9 REQUIRED)

# Not every distribution ships cppzmq's CMake package, so it is found by its files.
if(NOT TARGET roadscene::zmq)
  find_path(ROADSCENE_CPPZMQ_FOLDER zmq.hpp REQUIRED)
  find_library(ROADSCENE_ZMQ_LIBRARY zmq REQUIRED)
  add_library(roadscene::zmq INTERFACE IMPORTED GLOBAL)
  target_include_directories(roadscene::zmq INTERFACE ${ROADSCENE_CPPZMQ_FOLDER})
  target_link_libraries(roadscene::zmq INTERFACE ${ROADSCENE_ZMQ_LIBRARY})
endif()
