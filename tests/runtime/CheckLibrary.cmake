# Fails unless LIBRARY exports just the functions of HEADER and, if LIMIT is set, is smaller.

execute_process(COMMAND ${NM} --dynamic --defined-only --format=just-symbols ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
file(STRINGS ${HEADER} declared REGEX "^ATTNC_API")
list(TRANSFORM declared REPLACE "^.* (attnc_[a-z_]+)\\(.*$" "\\1")
list(SORT exported)
list(SORT declared)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "exported: ${exported}\ndeclared: ${declared}")
endif()

file(SIZE ${LIBRARY} size)
if(LIMIT AND size GREATER_EQUAL LIMIT)
  message(FATAL_ERROR "${LIBRARY} has ${size} bytes; the limit is ${LIMIT}")
endif()
