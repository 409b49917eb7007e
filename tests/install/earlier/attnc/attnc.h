/* The C API of 0.1, without its comments. Programs that were built with it must keep working. */
/* NOLINTBEGIN: this header is C */
#ifndef ATTNC_ATTNC_H
#define ATTNC_ATTNC_H
#include <stddef.h>
#include <stdint.h>
#define ATTNC_API __attribute__((visibility("default")))
#ifdef __cplusplus
extern "C" {
#endif
typedef int32_t attnc_status;
enum {
  ATTNC_OK = 0,
  ATTNC_INVALID_ARGUMENT = 1,
  ATTNC_INVALID_GRAPH = 2,
  ATTNC_UNAVAILABLE = 3,
  ATTNC_DEVICE_ERROR = 4,
  ATTNC_INTERNAL_ERROR = 5,
  ATTNC_OUT_OF_MEMORY = 6
};
ATTNC_API const char* attnc_version(void);
ATTNC_API const char* attnc_last_error(void);
typedef void (*attnc_log_callback)(const char* message, void* user_data);
ATTNC_API void attnc_set_log_callback(attnc_log_callback callback, void* user_data);
ATTNC_API attnc_status attnc_add_nvrtc_folder(const char* folder);
enum { ATTNC_DEVICE_CPU = 1, ATTNC_DEVICE_CUDA = 2 };
typedef struct attnc_device {
  int32_t type;
  int32_t id;
} attnc_device;
enum {
  ATTNC_CODE_INT = 0,
  ATTNC_CODE_UINT = 1,
  ATTNC_CODE_FLOAT = 2,
  ATTNC_CODE_BFLOAT = 4,
  ATTNC_CODE_BOOL = 6,
  ATTNC_CODE_FLOAT8_E4M3FN = 10,
  ATTNC_CODE_FLOAT8_E5M2 = 12
};
typedef struct attnc_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} attnc_dtype;
typedef struct attnc_tensor {
  void* data;
  attnc_device device;
  int32_t ndim;
  attnc_dtype dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
} attnc_tensor;
typedef struct attnc_graph attnc_graph;
enum { ATTNC_CAUSAL_NONE = 0, ATTNC_CAUSAL_TOP_LEFT = 1, ATTNC_CAUSAL_BOTTOM_RIGHT = 2 };
enum { ATTNC_ROTARY_NONE = 0, ATTNC_ROTARY_HALF = 1, ATTNC_ROTARY_INTERLEAVED = 2 };
enum { ATTNC_KEYS_DENSE = 0, ATTNC_KEYS_CACHE = 1, ATTNC_KEYS_PAGED = 2, ATTNC_KEYS_PACKED = 3 };
enum { ATTNC_LENGTHS_EACH = 0, ATTNC_LENGTHS_OFFSETS = 1, ATTNC_LENGTHS_SAME = 2 };
enum {
  ATTNC_CODES_PLAIN = 0,
  ATTNC_CODES_E4M3 = 1,
  ATTNC_CODES_E5M2 = 2,
  ATTNC_CODES_INT8 = 3,
  ATTNC_CODES_INT6 = 4,
  ATTNC_CODES_INT4 = 5
};
enum {
  ATTNC_SCALES_NONE = 0,
  ATTNC_SCALES_TENSOR = 1,
  ATTNC_SCALES_HEAD = 2,
  ATTNC_SCALES_TOKEN = 3,
  ATTNC_SCALES_GROUP = 4,
  ATTNC_SCALES_BLOCK = 5
};
typedef struct attnc_cache_format {
  int32_t codes;
  int32_t scales;
  int32_t group_size;
  attnc_dtype scale_dtype;
} attnc_cache_format;
typedef struct attnc_attention_options {
  size_t struct_size;
  attnc_dtype dtype;
  int32_t causal;
  int64_t head_size;
  int64_t value_size;
  int64_t group_size;
  int64_t value_group_size;
  int32_t return_lse;
  int32_t has_scale;
  double scale;
  int64_t batch_hint;
  int64_t heads_hint;
  int64_t query_length_hint;
  int64_t key_length_hint;
  int32_t align_bottom_right;
  int32_t has_window;
  int64_t window_left;
  int64_t window_right;
  int64_t chunk_size;
  double softcap;
  int32_t alibi;
  int32_t sinks;
  int32_t rotary;
  int32_t rotary_size;
  const char* score_formula;
  const char* mask_formula;
  int32_t slopes_by_request;
  attnc_dtype sink_dtype;
  attnc_dtype angle_dtype;
  int32_t key_layout;
  int64_t page_size;
  int32_t key_lengths;
  int32_t slots;
  int32_t left_pads;
  int32_t packed_queries;
  attnc_cache_format key_format;
  attnc_cache_format value_format;
  int32_t append;
  int32_t hold_query_positions;
  int32_t latent;
  int32_t return_key_weights;
  int32_t batch_invariant;
  const char* extra_inputs;
  const char* score_region;
  const char* mask_region;
  double dropout;
  attnc_cache_format query_format;
  int32_t int8_products;
} attnc_attention_options;
typedef struct attnc_merge_options {
  size_t struct_size;
  attnc_dtype dtype;
  int32_t parts;
  int64_t value_size;
} attnc_merge_options;
ATTNC_API int64_t attnc_length_class(int64_t length);
ATTNC_API int64_t attnc_query_length_class(int64_t length);
ATTNC_API attnc_status attnc_graph_create_attention(const attnc_attention_options* options,
                                                    attnc_graph** graph);
ATTNC_API attnc_status attnc_graph_create_merge(const attnc_merge_options* options,
                                                attnc_graph** graph);
ATTNC_API attnc_status attnc_graph_parse(const char* text, size_t size, const char* file_name,
                                         attnc_graph** graph);
ATTNC_API attnc_status attnc_graph_create_backward(const attnc_graph* forward,
                                                   const char* const* inputs, size_t count,
                                                   int deterministic, attnc_graph** graph);
ATTNC_API const char* attnc_graph_text(const attnc_graph* graph);
ATTNC_API void attnc_graph_destroy(attnc_graph* graph);
typedef struct attnc_kernel attnc_kernel;
typedef struct attnc_compile_options {
  size_t struct_size;
  attnc_device device;
  const char* gpu;
  const char* schedule;
  int32_t line_info;
} attnc_compile_options;
ATTNC_API attnc_status attnc_compile(const attnc_graph* graph, const attnc_compile_options* options,
                                     attnc_kernel** kernel);
ATTNC_API void attnc_kernel_destroy(attnc_kernel* kernel);
enum { ATTNC_ROLE_INPUT = 0, ATTNC_ROLE_UPDATED = 1, ATTNC_ROLE_OUTPUT = 2, ATTNC_ROLE_SCALAR = 3 };
typedef struct attnc_extent {
  int64_t factor;
  const char* symbol;
} attnc_extent;
typedef struct attnc_parameter {
  const char* name;
  int32_t role;
  attnc_dtype dtype;
  int32_t ndim;
  int32_t has_default;
  double default_value;
  attnc_extent shape[8];
} attnc_parameter;
ATTNC_API size_t attnc_kernel_parameter_count(const attnc_kernel* kernel);
ATTNC_API attnc_status attnc_kernel_parameter(const attnc_kernel* kernel, size_t index,
                                              attnc_parameter* parameter);
typedef struct attnc_arguments {
  size_t struct_size;
  const attnc_tensor* tensors;
  size_t tensor_count;
  const double* scalars;
  size_t scalar_count;
} attnc_arguments;
#define ATTNC_WORKSPACE_ALIGNMENT 256
ATTNC_API attnc_status attnc_workspace_size(const attnc_kernel* kernel,
                                            const attnc_arguments* arguments, size_t* size);
ATTNC_API attnc_status attnc_launch(const attnc_kernel* kernel, const attnc_arguments* arguments,
                                    void* workspace, size_t workspace_size, void* stream);
ATTNC_API attnc_status attnc_check_requests(const attnc_attention_options* options,
                                            const attnc_kernel* kernel,
                                            const attnc_arguments* arguments);
typedef struct attnc_call attnc_call;
ATTNC_API attnc_status attnc_call_create(const attnc_kernel* kernel,
                                         const attnc_arguments* arguments, attnc_call** call);
ATTNC_API attnc_status attnc_call_workspace_size(const attnc_call* call, void* const* data,
                                                 size_t* size);
ATTNC_API attnc_status attnc_call_launch(const attnc_call* call, void* const* data, void* workspace,
                                         size_t workspace_size, void* stream);
ATTNC_API void attnc_call_destroy(attnc_call* call);
typedef struct attnc_tuning attnc_tuning;
typedef int (*attnc_progress_callback)(const char* name, const char* stage, size_t done,
                                       size_t total, void* user_data);
typedef struct attnc_tune_options {
  size_t struct_size;
  int32_t candidates;
  int32_t dry_run;
  double seconds_per_candidate;
  double tolerance;
  attnc_progress_callback progress;
  void* user_data;
} attnc_tune_options;
ATTNC_API attnc_status attnc_tune(const attnc_kernel* kernel, const attnc_arguments* arguments,
                                  const attnc_tune_options* options, attnc_tuning** tuning);
ATTNC_API const char* attnc_tuning_name(const attnc_tuning* tuning);
typedef struct attnc_candidate {
  size_t struct_size;
  const char* schedule;
  const char* dropped;
  double seconds;
  int32_t is_winner;
} attnc_candidate;
ATTNC_API size_t attnc_tuning_candidate_count(const attnc_tuning* tuning);
ATTNC_API attnc_status attnc_tuning_candidate(const attnc_tuning* tuning, size_t index,
                                              attnc_candidate* candidate);
ATTNC_API void attnc_tuning_destroy(attnc_tuning* tuning);
ATTNC_API attnc_status attnc_load_bundle(const char* path);
ATTNC_API void attnc_set_never_compile(int enabled);
enum {
  ATTNC_EVENT_COMPILE = 0,
  ATTNC_EVENT_MEMORY_HIT = 1,
  ATTNC_EVENT_DISK_HIT = 2,
  ATTNC_EVENT_BUNDLE_HIT = 3,
  ATTNC_EVENT_FAILURE = 4,
  ATTNC_EVENT_BUNDLE_LOAD = 5
};
typedef struct attnc_event {
  size_t struct_size;
  int32_t kind;
  const char* name;
  double seconds;
} attnc_event;
typedef void (*attnc_event_callback)(const attnc_event* event, void* user_data);
ATTNC_API void attnc_set_event_callback(attnc_event_callback callback, void* user_data);
typedef struct attnc_counter {
  size_t struct_size;
  uint64_t count;
  double seconds;
} attnc_counter;
ATTNC_API attnc_status attnc_read_counter(int32_t kind, attnc_counter* counter);
#ifdef __cplusplus
}
#endif
#endif
/* NOLINTEND */
