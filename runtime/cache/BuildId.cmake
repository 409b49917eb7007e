# Writes OUTPUT, which defines the functions of BuildId.h, from the lists COMPILER and NVRTC of
# files under ROOT.

function(hash_files result)
  set(digests "")
  foreach(name IN LISTS ARGN)
    file(SHA256 "${ROOT}/${name}" digest)
    string(APPEND digests "${name} ${digest}\n")
  endforeach()
  string(SHA256 digest "${digests}")
  set(${result} ${digest} PARENT_SCOPE)
endfunction()

hash_files(compiler_id ${COMPILER} ${NVRTC})
hash_files(nvrtc_id ${NVRTC})
file(WRITE "${OUTPUT}" "#include \"runtime/cache/BuildId.h\"
const char* attnc::compilerBuildId() { return \"${compiler_id}\"; }
const char* attnc::nvrtcBuildId() { return \"${nvrtc_id}\"; }
")
