add_executable(attnc-opt Main.cpp)
target_link_libraries(attnc-opt PRIVATE attnc_compiler attnc_dialect MLIROptLib)
target_compile_options(attnc-opt PRIVATE ${ATTNC_PASS_OPTIONS})
