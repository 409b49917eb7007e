#include "runtime/api/Boundary.h"

#include "runtime/Notice.h"
#include "runtime/cuda/NvrtcSearch.h"

#include <new>

namespace attnc::api {
namespace {

thread_local std::string lastError;

/// In the order of DType.
constexpr std::array<attnc_dtype, 10> kTypes{{{ATTNC_CODE_FLOAT, 16, 1},
                                              {ATTNC_CODE_BFLOAT, 16, 1},
                                              {ATTNC_CODE_FLOAT, 32, 1},
                                              {ATTNC_CODE_INT, 32, 1},
                                              {ATTNC_CODE_INT, 64, 1},
                                              {ATTNC_CODE_BOOL, 8, 1},
                                              {ATTNC_CODE_FLOAT8_E4M3FN, 8, 1},
                                              {ATTNC_CODE_FLOAT8_E5M2, 8, 1},
                                              {ATTNC_CODE_INT, 8, 1},
                                              {ATTNC_CODE_UINT, 8, 1}}};

attnc_status keep(attnc_status status, const char* message) noexcept {
  try {
    lastError = message;
  } catch (const std::bad_alloc&) {
    lastError.clear();
  }
  return status;
}

attnc_status statusOf(Error::Kind kind) {
  switch (kind) {
  case Error::Kind::InvalidArgument: return ATTNC_INVALID_ARGUMENT;
  case Error::Kind::InvalidGraph: return ATTNC_INVALID_GRAPH;
  case Error::Kind::Unavailable: return ATTNC_UNAVAILABLE;
  case Error::Kind::Device: return ATTNC_DEVICE_ERROR;
  case Error::Kind::Internal: break;
  }
  return ATTNC_INTERNAL_ERROR;
}

} // namespace

attnc_status reportFailure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return keep(statusOf(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return keep(ATTNC_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return keep(ATTNC_INTERNAL_ERROR, error.what());
  } catch (...) {
    return keep(ATTNC_INTERNAL_ERROR, "unknown exception");
  }
}

std::optional<DType> typeOf(attnc_dtype type) {
  for (std::size_t index = 0; index < kTypes.size(); ++index)
    if (type.code == kTypes[index].code && type.bits == kTypes[index].bits && type.lanes == 1)
      return static_cast<DType>(index);
  return std::nullopt;
}

attnc_dtype dlpackOf(DType type) { return kTypes[static_cast<int>(type)]; }

std::string describe(attnc_dtype type) {
  return fmt::format("{{code {}, bits {}, lanes {}}}", type.code, type.bits, type.lanes);
}

} // namespace attnc::api

using namespace attnc;

const char* attnc_version() { return ATTNC_VERSION; }

const char* attnc_last_error() { return api::lastError.c_str(); }

void attnc_set_log_callback(attnc_log_callback callback, void* user_data) {
  if (callback == nullptr) return setNoticeHandler(nullptr);
  setNoticeHandler([=](const std::string& message) { callback(message.c_str(), user_data); });
}

attnc_status attnc_add_nvrtc_folder(const char* folder) {
  return api::guarded([&] { addNvrtcFolder(&api::required(folder, "folder")); });
}
