# Debian 12 has Catch2 2 and Debian 13 has Catch2 3. Either way, its main is compiled once.
find_package(Catch2 REQUIRED CONFIG)
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  add_library(attnc_catch INTERFACE)
  target_link_libraries(attnc_catch INTERFACE Catch2::Catch2WithMain)
else()
  file(CONFIGURE OUTPUT CatchMain.cpp
       CONTENT "#define CATCH_CONFIG_MAIN\n#include <catch2/catch.hpp>\n")
  add_library(attnc_catch STATIC ${CMAKE_CURRENT_BINARY_DIR}/CatchMain.cpp)
  target_compile_options(attnc_catch PRIVATE -O0)
  target_link_libraries(attnc_catch PUBLIC Catch2::Catch2)
endif()

# attnc_add_test(NAME SOURCES files... LIBRARIES targets...) builds build/tests/bin/NAME from
# Catch2 test cases, and registers it with CTest.
function(attnc_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE attnc_base attnc_catch ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

foreach(folder lit compiler simulator runtime launcher fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
