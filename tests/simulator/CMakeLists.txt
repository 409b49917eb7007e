find_package(Boost REQUIRED CONFIG COMPONENTS context)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_program(ATTNC_CLANG NAMES clang++-22 clang++ REQUIRED)

add_library(attnc_simulator SHARED Barriers.cpp Copies.cpp GlobalMemory.cpp Groups.cpp Launch.cpp
            Matmuls.cpp Numbers.cpp SharedMemory.cpp Warps.cpp)
target_link_libraries(attnc_simulator PRIVATE attnc_base Boost::context ${CMAKE_DL_LIBS})
target_compile_options(attnc_simulator PRIVATE -O3 -fno-semantic-interposition)
target_link_options(attnc_simulator PRIVATE LINKER:-Bsymbolic-functions)

add_library(attnc_simulator_nvrtc SHARED Nvrtc.cpp)
target_link_libraries(attnc_simulator_nvrtc PRIVATE attnc_base)
add_dependencies(attnc_simulator_nvrtc attnc_simulator)
set(translate "'${Python3_EXECUTABLE}' -B '${CMAKE_CURRENT_SOURCE_DIR}/translate.py'")
target_compile_definitions(attnc_simulator_nvrtc PRIVATE
  ATTNC_TRANSLATE="${translate} --compiler '${ATTNC_CLANG}' --simulator '$<TARGET_FILE:attnc_simulator>'")
set_target_properties(attnc_simulator_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)
set_target_properties(attnc_simulator attnc_simulator_nvrtc PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/simulator)
