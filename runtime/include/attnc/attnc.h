/* attnc's C API: build or parse a graph, compile it, and launch it on your stream.
 *
 * Errors: a function that can fail returns a status, and attnc_last_error() says why. On failure
 * it creates nothing. The library never aborts and never prints.
 * Ownership: each handle is freed by its own attnc_*_destroy, in any order. attnc keeps no pointer
 * that it was given past the call, apart from the log callback's.
 * Threads: handles never change, so any number of threads may use one at once.
 * Options: zero a struct, set `struct_size` to its sizeof, then set the fields you need. Later
 * versions add fields at the end, with zero as their default. */
#ifndef ATTNC_ATTNC_H
#define ATTNC_ATTNC_H

/* NOLINTBEGIN: this header is C */
#include <stddef.h>
#include <stdint.h>

#define ATTNC_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors and notices ---- */

typedef int32_t attnc_status;
enum {
  ATTNC_OK = 0,
  ATTNC_INVALID_ARGUMENT = 1, /* a tensor, option or GPU name that is wrong */
  ATTNC_INVALID_GRAPH = 2,    /* IR that doesn't parse, verify, fuse or fit the GPU */
  ATTNC_UNAVAILABLE = 3,      /* no driver, GPU or NVRTC, or one that is too old */
  ATTNC_DEVICE_ERROR = 4,     /* the driver or NVRTC reported a failure */
  ATTNC_INTERNAL_ERROR = 5,   /* a bug in attnc */
  ATTNC_OUT_OF_MEMORY = 6     /* on the host */
};

/* The library's version, such as "0.1.0". */
ATTNC_API const char* attnc_version(void);

/* The message of this thread's latest failure, valid until its next one. Never null. */
ATTNC_API const char* attnc_last_error(void);

/* Receives notices that are not failures, such as a cache folder that can't be written. It is
 * called on the thread that compiles. Null, the default, drops them. */
typedef void (*attnc_log_callback)(const char* message, void* user_data);
ATTNC_API void attnc_set_log_callback(attnc_log_callback callback, void* user_data);

/* Adds a folder in which to look for NVRTC, after the usual places. */
ATTNC_API attnc_status attnc_add_nvrtc_folder(const char* folder);

/* ---- Tensors ---- */

enum { ATTNC_DEVICE_CPU = 1, ATTNC_DEVICE_CUDA = 2 }; /* DLPack's DLDeviceType */
typedef struct attnc_device {
  int32_t type;
  int32_t id; /* the CUDA device's ordinal */
} attnc_device;

/* DLPack's DLDataTypeCode */
enum { ATTNC_CODE_INT = 0, ATTNC_CODE_FLOAT = 2, ATTNC_CODE_BFLOAT = 4, ATTNC_CODE_BOOL = 6 };
typedef struct attnc_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* 1 */
} attnc_dtype;

/* Has the layout of DLPack's DLTensor, so a pointer to one may be cast to the other. */
typedef struct attnc_tensor {
  void* data; /* may be null if the tensor is empty */
  attnc_device device;
  int32_t ndim;
  attnc_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements, of any sign; null means compact and row-major */
  uint64_t byte_offset;
} attnc_tensor;

/* ---- Graphs ---- */

typedef struct attnc_graph attnc_graph;

enum {
  ATTNC_CAUSAL_NONE = 0,
  ATTNC_CAUSAL_TOP_LEFT = 1,    /* query i sees keys 0..i, as in PyTorch */
  ATTNC_CAUSAL_BOTTOM_RIGHT = 2 /* the last query sees the last key, as in FlashAttention */
};

enum {
  ATTNC_ROTARY_NONE = 0,
  ATTNC_ROTARY_HALF = 1,       /* column c turns with c + rotary_size / 2, as in Llama */
  ATTNC_ROTARY_INTERLEAVED = 2 /* column 2c turns with 2c + 1, as in GPT-J */
};

/* softmax(scale * Q K^T) V on [batch, heads, length, size] tensors, and its usual variants. The
 * graph has those of these that its options ask for, in this order:
 *   tensors  q, k, v, slopes, sinks, cos, sin, out, lse
 *   scalars  scale, window_left, window_right, softcap */
typedef struct attnc_attention_options {
  size_t struct_size;
  attnc_dtype dtype;        /* float16 or bfloat16; all zero means bfloat16 */
  int32_t causal;           /* ATTNC_CAUSAL_* */
  int64_t head_size;        /* of Q and K: 1 to 512 */
  int64_t value_size;       /* of V and the output; 0 means head_size */
  int64_t group_size;       /* query heads for each head of K; 0 means 1 */
  int64_t value_group_size; /* query heads for each head of V; 0 means group_size */
  int32_t return_lse;       /* adds a float32 [batch, heads, queries] output, in natural log */
  int32_t has_scale;        /* 0 means 1 / sqrt(head_size) */
  double scale; /* a launch may pass another; if this one is positive, so must that be */
  /* Hints steer the choice of blocks and never limit what a kernel accepts. 0 means large. */
  int64_t batch_hint;
  int64_t heads_hint; /* query heads */
  int64_t query_length_hint;
  int64_t key_length_hint;
  /* Query i stands at key i. With this, or with ATTNC_CAUSAL_BOTTOM_RIGHT, it stands at key
   * i + keys - queries, for the window, the chunks, ALiBi and the rotary embedding. */
  int32_t align_bottom_right;
  int32_t has_window;
  /* The keys that a query sees before its own, and after it. -1 means all, and leaves that side's
   * scalar out of the graph. A launch may pass other values. */
  int64_t window_left;
  int64_t window_right;
  int64_t chunk_size; /* a query sees only its own chunk of this many keys; 0 means none */
  double softcap;     /* s = softcap * tanh(s / softcap); 0 means none. A launch may pass another */
  int32_t alibi;      /* then s -= slopes[h] * distance; slopes is float32 [heads] */
  int32_t sinks;      /* one more score in each softmax and LSE; sinks is float32 [heads] */
  /* ATTNC_ROTARY_*. cos and sin are float32 [positions, rotary_size / 2], with a row for each query
   * and each key; a position past their end reads the last row. */
  int32_t rotary;
  int32_t rotary_size; /* the leading columns of Q and K that turn; 0 means head_size */
  /* Python expressions over b, h, i, j, and the lengths M and N; null means none. */
  const char* score_formula; /* of the score s too, after ALiBi: "30 * tanh(s / 30)" */
  const char* mask_formula;  /* true where a key is visible: "j <= i and i - j < 1024" */
} attnc_attention_options;

/* The length that stands for `length`'s class: 64 up to 64, 1,024 below 2,048, and 8,192 from
 * there up. Pass it as a hint, and all lengths of a class share one kernel. */
ATTNC_API int64_t attnc_length_class(int64_t length);

ATTNC_API attnc_status attnc_graph_create_attention(const attnc_attention_options* options,
                                                    attnc_graph** graph);

/* Reads `size` bytes of IR, of any stage. `file_name` appears in messages, and may be null. */
ATTNC_API attnc_status attnc_graph_parse(const char* text, size_t size, const char* file_name,
                                         attnc_graph** graph);

/* The graph's IR, valid as long as the graph. */
ATTNC_API const char* attnc_graph_text(const attnc_graph* graph);

ATTNC_API void attnc_graph_destroy(attnc_graph* graph);

/* ---- Kernels ---- */

typedef struct attnc_kernel attnc_kernel;

typedef struct attnc_compile_options {
  size_t struct_size;
  /* Where the kernel runs; all zero means CUDA device 0. A CUDA kernel also runs on every other
   * device of that architecture. The CPU runs the interpreter, and needs no driver or NVRTC. */
  attnc_device device;
  /* Whose instruction family and budgets to use, such as "a100". Null means ATTNC_GPU's if that
   * is set, else the device's own. */
  const char* gpu;
  /* Fields of the schedule to fix, as in "blockM=128,blockN=64". Null leaves all to attnc. */
  const char* schedule;
} attnc_compile_options;

/* Takes the kernel from the cache, or compiles it. `options` may be null. It may be called while
 * a stream is being captured. */
ATTNC_API attnc_status attnc_compile(const attnc_graph* graph, const attnc_compile_options* options,
                                     attnc_kernel** kernel);

/* Launches that are queued, or captured in a CUDA graph, stay valid. */
ATTNC_API void attnc_kernel_destroy(attnc_kernel* kernel);

typedef struct attnc_arguments {
  size_t struct_size;
  const attnc_tensor* tensors; /* the graph's inputs, then its outputs */
  size_t tensor_count;
  const double* scalars; /* in the graph's order; those left out take their defaults */
  size_t scalar_count;
} attnc_arguments;

#define ATTNC_WORKSPACE_ALIGNMENT 256

/* The bytes of device memory that a launch on these tensors needs. It depends on their strides and
 * alignment too, since a view that the fast loads can't take is copied. */
ATTNC_API attnc_status attnc_workspace_size(const attnc_kernel* kernel,
                                            const attnc_arguments* arguments, size_t* size);

/* Checks the arguments and queues the kernel on `stream`, a CUstream or cudaStream_t of the
 * device's primary context. It doesn't allocate, synchronize or read device memory, and can be
 * captured in a CUDA graph. The workspace may hold anything, and must not be shared by launches
 * that may overlap. On the CPU the result is ready on return, and `stream` must be null. */
ATTNC_API attnc_status attnc_launch(const attnc_kernel* kernel, const attnc_arguments* arguments,
                                    void* workspace, size_t workspace_size, void* stream);

/* ---- Calls: check the shapes once, then launch with pointers alone ---- */

typedef struct attnc_call attnc_call;

/* Checks and keeps all of `arguments` but the tensors' `data` and `byte_offset`. */
ATTNC_API attnc_status attnc_call_create(const attnc_kernel* kernel,
                                         const attnc_arguments* arguments, attnc_call** call);

/* `data` holds the address of each tensor's first element. Null stands for addresses that are all
 * multiples of 16. */
ATTNC_API attnc_status attnc_call_workspace_size(const attnc_call* call, void* const* data,
                                                 size_t* size);

/* As attnc_launch. `data` holds the address of each tensor's first element. */
ATTNC_API attnc_status attnc_call_launch(const attnc_call* call, void* const* data, void* workspace,
                                         size_t workspace_size, void* stream);

ATTNC_API void attnc_call_destroy(attnc_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
