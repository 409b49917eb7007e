# Run with -P: writes OUTPUT, which defines a string for each file in the folder TEMPLATES.
file(GLOB files ${TEMPLATES}/*.cuh)
set(code "#include \"compiler/emit/Templates.h\"\n")
foreach(file IN LISTS files)
  get_filename_component(name ${file} NAME_WE)
  file(READ ${file} text)
  string(APPEND code "const std::string_view attnc::templates::${name} = R\"cuda(${text})cuda\";\n")
endforeach()
file(WRITE ${OUTPUT} "${code}")
