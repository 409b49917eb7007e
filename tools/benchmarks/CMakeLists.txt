add_executable(attnc-model Model.cpp)
target_link_libraries(attnc-model PRIVATE attnc_compiler attnc_llvm)
