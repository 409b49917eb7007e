// attnc.h for C++17: handles that free themselves, and exceptions in place of statuses. Objects
// move but don't copy, and any number of threads may use one at once.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace attnc {
inline namespace v1 {

class Exception : public std::runtime_error {
public:
  explicit Exception(attnc_status status)
      : std::runtime_error(attnc_last_error()), status_(status) {}
  [[nodiscard]] attnc_status status() const { return status_; }

private:
  attnc_status status_;
};

inline constexpr attnc_dtype kFloat16{ATTNC_CODE_FLOAT, 16, 1};
inline constexpr attnc_dtype kBFloat16{ATTNC_CODE_BFLOAT, 16, 1};
inline constexpr attnc_dtype kFloat32{ATTNC_CODE_FLOAT, 32, 1};
inline constexpr attnc_dtype kFloat8E4M3{ATTNC_CODE_FLOAT8_E4M3FN, 8, 1};
inline constexpr attnc_dtype kFloat8E5M2{ATTNC_CODE_FLOAT8_E5M2, 8, 1};
inline constexpr attnc_dtype kInt8{ATTNC_CODE_INT, 8, 1};
inline constexpr attnc_dtype kUInt8{ATTNC_CODE_UINT, 8, 1};
inline constexpr attnc_dtype kInt32{ATTNC_CODE_INT, 32, 1};

namespace detail {

inline void check(attnc_status status) {
  if (status != ATTNC_OK) throw Exception(status);
}

/// A C struct that starts zeroed, with its size set.
template <typename Struct> struct Versioned : Struct {
  Versioned() : Struct{} { this->struct_size = sizeof(Struct); }
};

template <typename Object, void (*Destroy)(Object*)> class Handle {
public:
  /// For the C API. Still owned by this object.
  [[nodiscard]] const Object* get() const { return object_.get(); }

protected:
  template <typename Create, typename... Values> Handle(Create create, Values... values) {
    Object* object = nullptr;
    check(create(values..., &object));
    object_.reset(object);
  }

private:
  struct Deleter {
    void operator()(Object* object) const { Destroy(object); }
  };
  std::unique_ptr<Object, Deleter> object_;
};

} // namespace detail

struct AttentionOptions : detail::Versioned<attnc_attention_options> {
  /// The keys that a query sees before its own, and after it; -1 means all.
  void setWindow(std::int64_t left, std::int64_t right) {
    has_window = 1;
    window_left = left;
    window_right = right;
  }
};

using MergeOptions = detail::Versioned<attnc_merge_options>;
using WriteOptions = detail::Versioned<attnc_write_options>;
using CompileOptions = detail::Versioned<attnc_compile_options>;
using TuneOptions = detail::Versioned<attnc_tune_options>;

/// Refers to contiguous ranges of attnc_tensor and of double, which must outlive it.
struct Operands : detail::Versioned<attnc_arguments> {
  template <typename Tensors> explicit Operands(const Tensors& all) {
    tensors = std::data(all);
    tensor_count = std::size(all);
  }
  template <typename Tensors, typename Scalars>
  Operands(const Tensors& all, const Scalars& values) : Operands(all) {
    scalars = std::data(values);
    scalar_count = std::size(values);
  }
};

class Graph : public detail::Handle<attnc_graph, attnc_graph_destroy> {
public:
  explicit Graph(const attnc_attention_options& options)
      : Handle(attnc_graph_create_attention, &options) {}

  explicit Graph(const attnc_merge_options& options) : Handle(attnc_graph_create_merge, &options) {}

  explicit Graph(const attnc_write_options& options) : Handle(attnc_graph_create_write, &options) {}

  /// Parses IR of any stage.
  explicit Graph(std::string_view text, const std::string& fileName = "graph")
      : Handle(attnc_graph_parse, text.data(), text.size(), fileName.c_str()) {}

  /// The backward pass of `forward`, for the inputs with these names.
  Graph(const Graph& forward, const std::vector<const char*>& inputs, bool deterministic = false)
      : Handle(attnc_graph_create_backward, forward.get(), inputs.data(), inputs.size(),
               deterministic ? 1 : 0) {}

  [[nodiscard]] std::string_view text() const { return attnc_graph_text(get()); }
};

class Kernel : public detail::Handle<attnc_kernel, attnc_kernel_destroy> {
public:
  explicit Kernel(const Graph& graph, const attnc_compile_options& options = CompileOptions())
      : Handle(attnc_compile, graph.get(), &options) {}

  /// The tensors, then the scalars. Their strings are valid as long as this object.
  [[nodiscard]] std::vector<attnc_parameter> parameters() const {
    std::vector<attnc_parameter> all(attnc_kernel_parameter_count(get()));
    for (std::size_t index = 0; index < all.size(); ++index)
      detail::check(attnc_kernel_parameter_sized(get(), index, &all[index], sizeof all[index]));
    return all;
  }

  /// Waits for the device, and throws if a request's offsets, length or pages are wrong.
  void checkRequests(const attnc_attention_options& options,
                     const attnc_arguments& arguments) const {
    detail::check(attnc_check_requests(&options, get(), &arguments));
  }

  [[nodiscard]] std::size_t workspaceSize(const attnc_arguments& arguments) const {
    std::size_t size = 0;
    detail::check(attnc_workspace_size(get(), &arguments, &size));
    return size;
  }

  void launch(const attnc_arguments& arguments, void* workspace = nullptr,
              std::size_t workspaceSize = 0, void* stream = nullptr) const {
    detail::check(attnc_launch(get(), &arguments, workspace, workspaceSize, stream));
  }
};

/// A kernel with all but its tensors' addresses bound.
class Call : public detail::Handle<attnc_call, attnc_call_destroy> {
public:
  Call(const Kernel& kernel, const attnc_arguments& arguments)
      : Handle(attnc_call_create, kernel.get(), &arguments) {}

  [[nodiscard]] std::size_t workspaceSize(void* const* data = nullptr) const {
    std::size_t size = 0;
    detail::check(attnc_call_workspace_size(get(), data, &size));
    return size;
  }

  void launch(void* const* data, void* workspace = nullptr, std::size_t workspaceSize = 0,
              void* stream = nullptr) const {
    detail::check(attnc_call_launch(get(), data, workspace, workspaceSize, stream));
  }

  void launchPlanned(void* const* data, void* workspace, std::size_t workspaceSize,
                     void* stream = nullptr) const {
    detail::check(attnc_call_launch_planned(get(), data, workspace, workspaceSize, stream));
  }
};

/// Times schedules for a kernel's graph, and keeps the winner for kernels that are compiled later.
class Tuning : public detail::Handle<attnc_tuning, attnc_tuning_destroy> {
public:
  Tuning(const Kernel& kernel, const attnc_arguments& arguments,
         const attnc_tune_options& options = TuneOptions())
      : Handle(attnc_tune, kernel.get(), &arguments, &options) {}

  /// The default schedule first. Their strings are valid as long as this object.
  [[nodiscard]] std::vector<attnc_candidate> candidates() const {
    std::vector<attnc_candidate> all(attnc_tuning_candidate_count(get()),
                                     detail::Versioned<attnc_candidate>());
    for (std::size_t index = 0; index < all.size(); ++index)
      detail::check(attnc_tuning_candidate(get(), index, &all[index]));
    return all;
  }
};

inline void loadBundle(const std::string& path) { detail::check(attnc_load_bundle(path.c_str())); }

inline void neverCompile(bool enabled = true) { attnc_set_never_compile(enabled ? 1 : 0); }

/// `kind` is one of ATTNC_EVENT_*.
inline attnc_counter counter(std::int32_t kind) {
  detail::Versioned<attnc_counter> result;
  detail::check(attnc_read_counter(kind, &result));
  return result;
}

using EventCallback = std::function<void(const attnc_event&)>;

/// Keeps `callback` until the next one replaces it. It must not throw. An empty one stops the
/// calls.
inline void setCallback(EventCallback callback) {
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const EventCallback> callback;
  };
  static auto* const slot = new Slot; // another thread may compile while the process exits
  const auto forward = [](const attnc_event* event, void*) noexcept {
    std::unique_lock lock(slot->mutex);
    const std::shared_ptr<const EventCallback> current = slot->callback;
    lock.unlock();
    if (*current) (*current)(*event);
  };
  const std::scoped_lock lock(slot->mutex);
  slot->callback = std::make_shared<const EventCallback>(std::move(callback));
  attnc_set_event_callback(forward, nullptr);
}

} // namespace v1
} // namespace attnc
