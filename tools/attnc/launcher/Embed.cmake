# Run with -P: writes OUTPUT, which defines Embedded.h's strings from the list FILES.
foreach(file IN LISTS FILES)
  file(READ ${file} text)
  string(REGEX MATCHALL "#include <[a-z_.]+>" found "${text}") # not those of fmt and LLVM
  list(APPEND includes ${found})
  string(REGEX REPLACE "(#include [^\n]*|#pragma once)\n+" "" text "${text}")
  string(REGEX REPLACE "std::span([<(])" "Span\\1" text "${text}")
  string(APPEND code "\n${text}")
endforeach()
list(REMOVE_ITEM includes "#include <span>")
list(REMOVE_DUPLICATES includes)
list(SORT includes)
list(JOIN includes "\n" includes)
file(WRITE ${OUTPUT} "#include \"tools/attnc/launcher/Embedded.h\"
const std::string_view attnc::cli::embedded::includes = R\"text(${includes})text\";
const std::string_view attnc::cli::embedded::code = R\"text(${code})text\";
")
