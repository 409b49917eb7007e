# Stands in for the project when pip runs with ATTNC_PREBUILT=FOLDER: it compiles nothing, and
# installs from that build folder, which it leaves configured as it was.
cmake_minimum_required(VERSION 3.25)
project(attnc_prebuilt LANGUAGES NONE)

get_filename_component(build "$ENV{ATTNC_PREBUILT}" ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR}/../..)
foreach(file cmake_install.cmake bin/attnc lib/libattnc.so)
  if(NOT EXISTS ${build}/${file})
    message(FATAL_ERROR "ATTNC_PREBUILT is ${build}, which has no ${file}. "
                        "Run `tools/dev build` first, or unset ATTNC_PREBUILT.")
  endif()
endforeach()
install(SCRIPT ${build}/cmake_install.cmake COMPONENT wheel)
