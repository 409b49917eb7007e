# What every target shares: the language, the warnings, the output folders and fmt.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
                    -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections)

find_package(Threads REQUIRED)

add_library(attnc_base INTERFACE)
target_include_directories(attnc_base INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(attnc_base SYSTEM INTERFACE ${PROJECT_BINARY_DIR}) # generated code
target_link_libraries(attnc_base INTERFACE fmt::fmt-header-only Threads::Threads)
# fmt 10's compile-time check of format strings doesn't build with clang 22.
target_compile_definitions(attnc_base INTERFACE FMT_CONSTEVAL=)
