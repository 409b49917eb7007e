find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(reference ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/reference.py
              --tablegen ${ATTNC_TABLEGEN} --opt $<TARGET_FILE:attnc-opt>)
foreach(folder IN LISTS MLIR_INCLUDE_DIRS)
  list(APPEND reference --include ${folder})
endforeach()

add_custom_target(attnc-docs COMMAND ${reference} write COMMENT "Writing docs/reference" VERBATIM)
add_dependencies(attnc-docs attnc-opt)

if(ATTNC_BUILD_TESTS)
  add_test(NAME reference-pages COMMAND ${reference} check-pages)
  add_test(NAME reference-examples COMMAND ${reference} check-examples)
endif()
