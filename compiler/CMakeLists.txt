add_library(attnc_compiler STATIC Gpu.cpp)
target_link_libraries(attnc_compiler PUBLIC attnc_base)
