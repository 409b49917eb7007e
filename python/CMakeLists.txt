# Copies the package into build/python, from where it finds build/lib/libattnc.so.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     attnc/*.py attnc/py.typed)
# The copy of a module that has since been moved or deleted could still be imported.
file(GLOB_RECURSE stale RELATIVE ${PROJECT_BINARY_DIR}/python
     ${PROJECT_BINARY_DIR}/python/attnc/*.py)
list(REMOVE_ITEM stale ${sources})
foreach(copy IN LISTS stale)
  file(REMOVE ${PROJECT_BINARY_DIR}/python/${copy})
endforeach()

set(copies "")
foreach(source IN LISTS sources)
  set(copy ${PROJECT_BINARY_DIR}/python/${source})
  add_custom_command(
    OUTPUT ${copy}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${copy}
    DEPENDS ${source}
    COMMENT "Copying ${source}")
  list(APPEND copies ${copy})
endforeach()
add_custom_target(attnc_python ALL DEPENDS ${copies})
add_dependencies(attnc_python attnc)
