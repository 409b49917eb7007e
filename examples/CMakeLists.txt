add_library(attnc_example_driver STATIC cuda_driver.c)
target_link_libraries(attnc_example_driver PRIVATE ${CMAKE_DL_LIBS})

function(attnc_add_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE attnc attnc_example_driver)
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()

attnc_add_example(attnc-embed embed.cpp)
attnc_add_example(attnc-launch-time launch_time.c)
attnc_add_example(attnc-serve serve.cpp)
