# shellcheck shell=bash disable=SC2154
# The part of tools/dev that finds a compiler and MLIR, and configures the build folder with them.

conda=$downloads/conda

need_packages() {
  local package missing=() sudo=()
  if ! command -v apt-get >/dev/null; then
    say "No apt-get: assuming that the equivalents of these are installed: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "no sudo here; as root, run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  "${sudo[@]}" apt-get update -qq || say "Some package lists couldn't be updated"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" ||
    die "apt-get couldn't install these; on Debian 12 or 13, enable the updates and security archives"
}

need_venv() {
  [[ -x $1/bin/pip ]] && return
  need_packages python3-venv ca-certificates
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "python3 is $(python3 --version 2>&1); put Python 3.10 or newer first on PATH"
  python3 -m venv "$1"
}

# need_pip_tools REQUIREMENT... puts programs from PyPI in pip/bin.
need_pip_tools() {
  need_venv "$downloads/pip"
  "$downloads/pip/bin/python" -m pip install --disable-pip-version-check --quiet "$@"
}

# need_conda SET puts one of conda_env.py's sets in conda/SET. An environment can't be renamed, so a
# copy of that script marks one that is whole and current.
need_conda() {
  local folder=$conda/$1
  [[ -f $folder/installed-by && $(<"$folder/installed-by") == "$(<tools/conda_env.py)" ]] && return
  [[ $(uname -m) == x86_64 ]] || die "conda-forge's $1 is for x86_64, and this is $(uname -m)"
  need_pip_tools 'py-rattler~=0.30.0'
  say "Installing the $1 from conda-forge in $folder"
  RATTLER_CACHE_DIR=$conda/cache "$downloads/pip/bin/python" tools/conda_env.py "$1" "$folder" ||
    die "couldn't install the $1 from conda-forge"
  cp tools/conda_env.py "$folder/installed-by"
}

# setting NAME prints the build folder's value of a CMake variable, if it has one.
setting() {
  [[ ! -f $build/CMakeCache.txt ]] || sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"
}

is_configured() { [[ -f $build/build.ninja || -f $build/Makefile ]]; }

# Debian has MLIR 22 from release 12 on. Testing and unstable have no number.
system_has_mlir() (
  unset ID VERSION_ID
  # shellcheck disable=SC1091
  source /etc/os-release 2>/dev/null && [[ $ID == debian ]] && ((${VERSION_ID:-99} >= 12))
)

# Prints `system` or `conda`. A configured folder keeps the one that it has.
toolchain() {
  local asked=${ATTNC_TOOLCHAIN:-} found=conda
  [[ $asked =~ ^(system|conda|)$ ]] || die "ATTNC_TOOLCHAIN is '$asked'; use system or conda"
  if is_configured; then
    [[ $(setting CMAKE_CXX_COMPILER) == "$conda"/* ]] || found=system
    [[ ${asked:-$found} == "$found" ]] ||
      die "$build was configured with the $found toolchain; remove it, or set ATTNC_BUILD_DIR"
  elif [[ -n ${MLIR_DIR:-} ]]; then
    [[ $asked != conda ]] || die "the conda toolchain has its own MLIR; unset MLIR_DIR"
    found=system
  elif system_has_mlir; then
    found=system
  fi
  echo "${asked:-$found}"
}

# The tests and checkers need Clang's tools, lit, Catch2 and Boost as Debian packs them.
need_system_toolchain() {
  local chosen
  chosen=$(toolchain)
  [[ $chosen == system ]] ||
    die "$command needs Debian 12 or 13 and its toolchain; conda-forge's serves demo, build and dist"
}

# configure [CMAKE_ARGUMENT...]. A folder that is configured, by plain CMake too, keeps its settings.
configure() {
  local chosen settings=()
  chosen=$(toolchain)
  if [[ $chosen == conda ]]; then
    local folder=$conda/toolchain
    need_conda toolchain
    [[ $PATH == "$folder/bin:"* ]] || PATH=$folder/bin:$PATH
    settings=(-DCMAKE_C_COMPILER="$folder/bin/clang" -DCMAKE_CXX_COMPILER="$folder/bin/clang++"
      -DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS=-fuse-ld=lld -DCMAKE_PREFIX_PATH="$folder"
      -DATTNC_SYSROOT="$folder" -DATTNC_BUILD_TESTS=OFF)
  else
    local packages=(cmake ninja-build clang-22 lld-22 libfmt-dev libcli11-dev libdlpack-dev python3)
    packages+=(catch2 libboost-context-dev) # for the tests
    [[ -n ${MLIR_DIR:-} ]] || packages+=(libmlir-22-dev mlir-22-tools llvm-22-dev llvm-22-tools)
    need_packages "${packages[@]}"
    [[ $(setting ATTNC_SYSROOT) != "$conda/sysroot" ]] || need_conda sysroot
    settings=(-DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22
      -DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS=-fuse-ld=lld-22 ${MLIR_DIR:+"-DMLIR_DIR=$MLIR_DIR"})
  fi
  is_configured && return
  say "Configuring $build"
  cmake -S . -B "$build" -G Ninja "${settings[@]}" "$@"
}

# From here on, the folder's library and commands are linked for glibc 2.28.
configure_portable() {
  configure
  [[ -z $(setting ATTNC_SYSROOT) ]] || return 0
  need_conda sysroot
  say "Configuring $build to link for glibc 2.28"
  cmake -S . -B "$build" -DATTNC_SYSROOT="$conda/sysroot"
}
