# Part of attnc's build, and also a project of its own that uses an installed attnc.
if(NOT TARGET attnc::attnc)
  cmake_minimum_required(VERSION 3.25)
  project(attnc_examples LANGUAGES C CXX)
  set(CMAKE_CXX_STANDARD 20)
  find_package(attnc REQUIRED)
endif()

add_library(attnc_example_driver STATIC cuda_driver.c)
target_link_libraries(attnc_example_driver PRIVATE ${CMAKE_DL_LIBS})

function(attnc_add_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE attnc::attnc attnc_example_driver)
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()

attnc_add_example(attnc-attend attend.c)
attnc_add_example(attnc-embed embed.cpp)
attnc_add_example(attnc-launch-time launch_time.c)
attnc_add_example(attnc-serve serve.cpp)
