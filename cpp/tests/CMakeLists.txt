find_program(ROADSCENE_PROGRAM roadscene HINTS ${PROJECT_SOURCE_DIR}/.venv/bin)

add_executable(client_test client_test.cpp)
target_compile_options(client_test PRIVATE -Wall -Wextra -Werror)
target_link_libraries(client_test PRIVATE roadscene::client)
add_test(NAME client COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/with_daemon.sh ${ROADSCENE_PROGRAM} $<TARGET_FILE:client_test>)

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME installed_example COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/cpp/example ${CMAKE_CURRENT_BINARY_DIR}/example
  --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
  --test-command weather ipc://${CMAKE_CURRENT_BINARY_DIR}/nobody 1)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(installed_example PROPERTIES FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "stale")
