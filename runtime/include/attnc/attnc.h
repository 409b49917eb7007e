/* attnc's C API: build or parse a graph, compile it, and launch it on your stream.
 *
 * Errors: a function that can fail returns a status, and attnc_last_error() says why. On failure
 * it creates nothing. The library never aborts and never prints.
 * Ownership: each handle is freed by its own attnc_*_destroy, in any order. attnc keeps no pointer
 * that it was given past the call, apart from the callbacks'.
 * Threads: handles never change, so any number of threads may use one at once.
 * Options: zero a struct, set `struct_size` to its sizeof, then set the fields you need. Later
 * versions add fields at the end, with zero as their default.
 * Versions: a program runs unchanged on any later library of the same major version. Each struct
 * that has no `struct_size` says how it grows. */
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

/* ---- Tensors. These three structs are DLPack's, and grow only by new device and type codes. What
 * else a launch comes to need is added to attnc_arguments. ---- */

enum { ATTNC_DEVICE_CPU = 1, ATTNC_DEVICE_CUDA = 2 }; /* DLPack's DLDeviceType */
typedef struct attnc_device {
  int32_t type;
  int32_t id; /* the CUDA device's ordinal */
} attnc_device;

/* DLPack's DLDataTypeCode */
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
  ATTNC_ROTARY_HALF = 1,       /* column c pairs with c + rotary_size / 2, as in Llama */
  ATTNC_ROTARY_INTERLEAVED = 2 /* column 2c pairs with 2c + 1, as in GPT-J */
};

/* Where a request's keys and values lie. Any strides will do, so a pool whose tokens come before
 * its heads is a view. */
enum {
  ATTNC_KEYS_DENSE = 0, /* [batch, heads, keys, size], all in use */
  ATTNC_KEYS_CACHE = 1, /* [batch, heads, capacity, size], in use up to a length */
  /* [pages, heads, page_size, size]. Key j of request b is in page page_table[b, j / page_size]. */
  ATTNC_KEYS_PAGED = 2,
  ATTNC_KEYS_PACKED = 3, /* [1, heads, tokens, size], from key_starts[b] up to key_ends[b] */
  /* A pool of [1, heads, tokens, size], or with page_size of pages. Key j of request b and head h
   * is at the slot indices[b, h, j]: a token, or page * page_size + its place in the page. A
   * negative slot is padding, and one past the pool makes its rows NaN. For a list for each query,
   * make each query a request. There is no causal mask, window, ALiBi or rotary embedding, and in a
   * formula j is the slot. A batch_hint below 512 has the lists split, to fill the GPU. */
  ATTNC_KEYS_CHOSEN = 4
};

/* How many keys a request has in a cache, paged or not, before any are appended. */
enum {
  ATTNC_LENGTHS_EACH = 0,    /* key_lengths[b] */
  ATTNC_LENGTHS_OFFSETS = 1, /* key_ends[b] - key_starts[b] */
  ATTNC_LENGTHS_SAME = 2     /* the scalar key_length; by default, the cache is full */
};

enum {
  ATTNC_CODES_PLAIN = 0, /* the graph's dtype */
  ATTNC_CODES_E4M3 = 1,
  ATTNC_CODES_E5M2 = 2,
  ATTNC_CODES_INT8 = 3,
  /* Signed, and packed into a uint8 tensor whose rows have size * bits / 8 bytes. Code c begins at
   * bit c * bits of its row, lowest bits first. */
  ATTNC_CODES_INT6 = 4,
  ATTNC_CODES_INT4 = 5
};

enum {
  ATTNC_SCALES_NONE = 0,
  ATTNC_SCALES_TENSOR = 1, /* the scalar k_scale or v_scale; by default 1 */
  ATTNC_SCALES_HEAD = 2,   /* k_scales or v_scales, [batch, heads]; a stride of 0 shares them */
  ATTNC_SCALES_TOKEN = 3,  /* k_scales or v_scales, with the cache's first three sizes and then 1 */
  ATTNC_SCALES_GROUP = 4,  /* and then size / group_size */
  /* [batch, heads, blocks], with one for each group_size tokens; later tokens take the last. Only
   * for ATTNC_KEYS_DENSE, with queries that aren't packed. */
  ATTNC_SCALES_BLOCK = 5
};

/* How queries, keys or values are stored: an element is its code times its scale. Codes that aren't
 * plain need a size that is a multiple of 16, and only they take scales by token, group or block.
 *
 * Options hold it by value, so its size is final. It grows by new values of `codes` and `scales`,
 * which an earlier library refuses, and by fields for those at the end of the options. */
typedef struct attnc_cache_format {
  int32_t codes;      /* ATTNC_CODES_* */
  int32_t scales;     /* ATTNC_SCALES_* */
  int32_t group_size; /* for ATTNC_SCALES_GROUP: a multiple of 16 that divides the size */
  /* Of k_scales or v_scales: any float; all zero means float32. Those by token or group may be
   * uint8, for e8m0, unless they are written. */
  attnc_dtype scale_dtype;
} attnc_cache_format;

/* softmax(scale * Q K^T) V on [batch, heads, length, size] tensors, and its usual variants. The
 * graph has those of these that its options ask for, in this order:
 *   inputs   q, k, v, q_scales, k_scales, v_scales, k_tail, k_new, v_new, query_starts, query_ends,
 *            key_starts, key_ends, new_starts, new_ends, queries_used, keys_used, key_lengths,
 *            slots, left_pads, page_table, indices, slopes, sinks, cos, sin, seed
 *   outputs  out, lse, key_weights, max_scores
 *   scalars  scale, window_left, window_right, softcap, key_length, q_scale, k_scale, v_scale,
 *            dropout
 * The inputs from query_starts to left_pads are int32 [batch], page_table is int32
 * [batch, pages of a request], and indices int32 [batch, heads of K, count].
 * attnc_kernel_parameter_sized lists a kernel's own.
 *
 * No value in those tables causes an access outside the tensors. A wrong length, offset, slot or
 * pad, or a new key past the capacity, makes the request's rows NaN, and a page that doesn't exist
 * does so to the rows that see it. attnc_check_requests names the cause. In a layout that isn't
 * dense, keys past a request's length or behind the window of all its queries are never read. */
typedef struct attnc_attention_options {
  size_t struct_size;
  attnc_dtype dtype;        /* float16, bfloat16 or float32; all zero means bfloat16 */
  int32_t causal;           /* ATTNC_CAUSAL_* */
  int64_t head_size;        /* of Q and K: 1 to 512, or to 576 with `latent` */
  int64_t value_size;       /* of V and the output; 0 means head_size */
  int64_t group_size;       /* query heads for each head of K; 0 means 1 */
  int64_t value_group_size; /* query heads for each head of V; 0 means group_size */
  int32_t return_lse;       /* adds a float32 [batch, heads, queries] output, in natural log */
  int32_t has_scale;        /* 0 means 1 / sqrt(head_size) */
  double scale; /* a launch may pass another; if this one is positive, so must that be */
  /* Hints steer the choice of blocks and never limit what a kernel accepts. 0 means large. Those
   * of the lengths are for the longest request. */
  int64_t batch_hint;
  int64_t heads_hint; /* query heads */
  int64_t query_length_hint;
  int64_t key_length_hint;
  /* Query i stands at key i. With this, or with ATTNC_CAUSAL_BOTTOM_RIGHT, it stands at key
   * i + keys - queries, for the window, the chunks, ALiBi and the rotary embedding. */
  int32_t align_bottom_right;
  int32_t has_window;
  /* The keys that a query sees before its own, and after it. -1 means all, and leaves that side's
   * scalar out of the graph. A side below -1 counts the other way, and two such mean no window. A
   * launch may pass other values. */
  int64_t window_left;
  int64_t window_right;
  int64_t chunk_size; /* a query sees only its own chunk of this many keys; 0 means none */
  double softcap;     /* s = softcap * tanh(s / softcap); 0 means none. A launch may pass another */
  int32_t alibi;      /* then s -= slopes[h] * distance; slopes is float32 [heads] */
  int32_t sinks;      /* one more score in each softmax and LSE; sinks is float32 [heads] */
  /* ATTNC_ROTARY_*. cos and sin are float32 [positions, rotary_size / 2], with a row for each query
   * and each key; a position past their end reads the last row. */
  int32_t rotary;
  int32_t rotary_size; /* leading columns of Q and K to rotate; 0 means head_size */
  /* Python expressions over b, h, i, j, and the lengths M and N; null means none. */
  const char* score_formula; /* of the score s too, after ALiBi: "30 * tanh(s / 30)" */
  const char* mask_formula;  /* true where a key is visible: "j <= i and i - j < 1024" */
  int32_t slopes_by_request; /* slopes is [batch, heads] */
  attnc_dtype sink_dtype;    /* of sinks: any float; all zero means float32 */
  attnc_dtype angle_dtype;   /* of cos and sin, likewise */

  /* Serving. Indices, lengths and alignment in all the options above are each request's own. An
   * engine wants ATTNC_CAUSAL_BOTTOM_RIGHT or align_bottom_right. */
  int32_t key_layout;  /* ATTNC_KEYS_* */
  int64_t page_size;   /* for ATTNC_KEYS_PAGED or ATTNC_KEYS_CHOSEN: any, from 1 */
  int32_t key_lengths; /* ATTNC_LENGTHS_*, for ATTNC_KEYS_CACHE and ATTNC_KEYS_PAGED */
  int32_t slots;       /* request b uses entry slots[b] of the cache, or of the page table */
  int32_t left_pads;   /* its keys begin at left_pads[b] in the cache; its length counts the pad */
  /* q and out are [1, heads, tokens, size], and lse [1, heads, tokens]. Request b has the tokens
   * from query_starts[b] up to query_ends[b], which may be two views of one array of offsets. Rows
   * of the outputs that belong to no request are zero. */
  int32_t packed_queries;
  attnc_cache_format key_format;
  attnc_cache_format value_format;
  /* First writes k_new and v_new into the cache, after each request's length, and attends to them
   * too. They have the graph's dtype, and are [batch, heads, new keys, size], or packed as the
   * queries are. The lengths are the caller's to advance. Scales by tensor or head are read; those
   * by token or group are computed, and written to k_scales and v_scales.
   *
   * A cache holds keys that are already rotated, so `rotary` applies only to q and k_new. New key t
   * and query t are at position length + t; with nothing appended, the last query is at length - 1.
   */
  int32_t append;
  int32_t hold_query_positions; /* with append and rotary: every query is at position length */
  /* Absorbed MLA: the values are the keys' first value_size columns, and are read with them. There
   * is no v or v_new. value_format must equal key_format, and k_scales by token or group serves
   * both. */
  int32_t latent;
  /* Adds a float32 output, [batch, query heads, capacity] or packed as the keys are: each key's
   * attention weight, summed over the request's queries. It costs a second pass over the keys. */
  int32_t return_key_weights;
  /* A request's results have the same bits from this kernel whatever else is in the batch. */
  int32_t batch_invariant;

  /* For a front end's own scores and masks, in the syntax of a graph; null means none. The regions
   * follow the formulas. Each is ops that end in an attn.yield, and may use %b, %h, %i, %j, the
   * lengths %m and %n, a score's %s, and the extra inputs. Begin other names with `mod`, and
   * symbols with T. */
  const char* extra_inputs; /* follow the other inputs and scalars: "%mod_tree: [T, T] i1" */
  const char* score_region;
  const char* mask_region;

  /* The share of the weights to drop, up to 1; the others grow to make up for them. 0 means none,
   * and a launch may pass another. Which are dropped follows from seed, an int32 [2] in device
   * memory. */
  double dropout;

  /* Plain or ATTNC_CODES_E4M3, with scales by tensor, block or head; the last are for each head of
   * K. The output keeps `dtype`. Where dense keys and values are e4m3 too, Hopper's tensor cores
   * multiply all three as they are, and the weights are rounded to e4m3. */
  attnc_cache_format query_format;
  /* First quantizes dense 16-bit Q and K to int8, with a scale for each row, and multiplies those.
   */
  int32_t int8_products;
  int32_t reserved; /* ignored: an older caller's padding */

  /* Of a request's packed queries, only the first queries_used[b] count. The others belong to no
   * request. A count beyond its span makes the request's rows NaN. */
  int32_t used_queries;
  int32_t used_keys; /* likewise keys_used[b], of packed or chosen keys */
  /* With append: k_new and v_new are [1, heads, tokens, size], however the queries lie. Request b
   * has those from new_starts[b] up to new_ends[b]. */
  int32_t packed_new_keys;
  /* With append: k_new and v_new hold codes, widened to the graph's dtype, so they aren't divided
   * by their scales. Those can't be by token or group. */
  int32_t append_codes;

  /* The keys' last columns, a multiple of 64, aren't codes: k_tail holds them in the graph's dtype.
   * The codes before them have scales by token or group, and nothing is appended. Views of one
   * buffer give DeepSeek's rows of 656 and 584 bytes. */
  int64_t tail_size;
  /* For chosen keys. A slot past the pool is padding too, and keys_used is clamped. A sink may be
   * plus infinity. The LSE leaves it out, and is plus infinity for an empty list. */
  int32_t like_flash_mla;
  /* For chosen keys. Adds each row's greatest score, as float32 [batch, heads, queries]. */
  int32_t return_max_scores;
} attnc_attention_options;

/* Joins attentions of the same queries to disjoint sets of keys, by their LSEs. The tensors are
 * part0, lse0, part1, lse1 and so on, then out and lse: [batch, heads, queries, value_size], and
 * float32 [batch, heads, queries]. A part's row whose LSE is minus infinity may hold anything. */
typedef struct attnc_merge_options {
  size_t struct_size;
  attnc_dtype dtype;  /* float16, bfloat16 or float32; all zero means bfloat16 */
  int32_t parts;      /* 1 to 31; 0 means 2. For more, merge in groups */
  int64_t value_size; /* 1 to 1,024 */
} attnc_merge_options;

/* Writes rows of keys and values to the flat slots of a paged pool, quantized as `append` does. The
 * graph has no outputs, and those of these that its options ask for, in this order:
 *   k, v                [pages, heads, page size, size], in their formats; updated
 *   k_scales, v_scales  as ATTNC_SCALES_* says; those by token or group are computed, and updated
 *   k_new, v_new        [batch, heads, tokens, size]; packed tokens are a batch of 1
 *   slots               [batch, tokens]: a row's page * page size + its place in the page
 *   scalars             k_scale, v_scale
 * A row whose slot is outside the pool, as -1 is, isn't written. No two may have the same slot. */
typedef struct attnc_write_options {
  size_t struct_size;
  attnc_dtype dtype;      /* of k_new and v_new: float16 or bfloat16; all zero means bfloat16 */
  attnc_dtype slot_dtype; /* int32 or int64; all zero means int32 */
  int64_t head_size;      /* of the keys: 1 to 512, or to 576 with `latent` */
  int64_t value_size;     /* 0 means head_size */
  attnc_cache_format key_format;
  attnc_cache_format value_format;
  int64_t latent; /* there are only keys, as in MLA */
} attnc_write_options;

/* The length that stands for `length`'s class: 64 up to 64, 1,024 below 2,048, and 8,192 from
 * there up. Pass it as a hint, and all lengths of a class share one kernel. */
ATTNC_API int64_t attnc_length_class(int64_t length);

/* The same for the queries, where the keys aren't dense: up to 64, the next power of two. A small
 * hint gives a decoding schedule, which packs query heads into one tile and splits the keys. */
ATTNC_API int64_t attnc_query_length_class(int64_t length);

ATTNC_API attnc_status attnc_graph_create_attention(const attnc_attention_options* options,
                                                    attnc_graph** graph);

ATTNC_API attnc_status attnc_graph_create_merge(const attnc_merge_options* options,
                                                attnc_graph** graph);

ATTNC_API attnc_status attnc_graph_create_write(const attnc_write_options* options,
                                                attnc_graph** graph);

/* Reads `size` bytes of IR, of any stage. `file_name` appears in messages, and may be null. */
ATTNC_API attnc_status attnc_graph_parse(const char* text, size_t size, const char* file_name,
                                         attnc_graph** graph);

/* Derives the gradients of the `count` tensor inputs that `inputs` names. The new graph's tensors
 * are the inputs of `forward`, its outputs as it wrote them, and `d_NAME` for each of those; it has
 * the same scalars, and its outputs are `d_NAME` for each of `inputs`. Its text is internal IR.
 * With `deterministic`, its sums are taken in a fixed order, and its results repeat bit for bit.
 * Packed sequences must not overlap, and rows that belong to none need an upstream gradient of
 * zero. */
ATTNC_API attnc_status attnc_graph_create_backward(const attnc_graph* forward,
                                                   const char* const* inputs, size_t count,
                                                   int deterministic, attnc_graph** graph);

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
  /* Fields of the schedule to fix, as in "blockM=128,blockN=64". Null leaves all to attnc,
   * which takes a tuned schedule if there is one. */
  const char* schedule;
  /* Adds line information for Nsight Compute, as ATTNC_LINE_INFO=1 does for every kernel. */
  int32_t line_info;
} attnc_compile_options;

/* Takes the kernel from a bundle or the cache, or compiles it. `options` may be null. It may be
 * called while a stream is being captured. */
ATTNC_API attnc_status attnc_compile(const attnc_graph* graph, const attnc_compile_options* options,
                                     attnc_kernel** kernel);

/* Launches that are queued, or captured in a CUDA graph, stay valid. */
ATTNC_API void attnc_kernel_destroy(attnc_kernel* kernel);

enum {
  ATTNC_ROLE_INPUT = 0,
  ATTNC_ROLE_UPDATED = 1, /* an input that a launch also writes to */
  ATTNC_ROLE_OUTPUT = 2,
  ATTNC_ROLE_SCALAR = 3
};

/* A size: `factor`, times the value of `symbol` unless that is null. It grows by further arrays at
 * the end of attnc_parameter. */
typedef struct attnc_extent {
  int64_t factor;
  const char* symbol;
} attnc_extent;

/* A tensor or scalar of a kernel's graph. Later versions add fields at the end. */
typedef struct attnc_parameter {
  const char* name;
  int32_t role; /* ATTNC_ROLE_* */
  attnc_dtype dtype;
  int32_t ndim; /* 0 for a scalar */
  int32_t has_default;
  double default_value;
  attnc_extent shape[8];
} attnc_parameter;

/* Of the tensors and the scalars together. */
ATTNC_API size_t attnc_kernel_parameter_count(const attnc_kernel* kernel);

/* The tensors come first, then the scalars, each in the order in which a launch takes them. The
 * strings are valid as long as the kernel. `size` is your `sizeof *parameter`: just that many bytes
 * are written, and fields that this library doesn't have are zero. */
ATTNC_API attnc_status attnc_kernel_parameter_sized(const attnc_kernel* kernel, size_t index,
                                                    attnc_parameter* parameter, size_t size);

/* The same, for the fields up to `shape`. It will never write a later one. */
ATTNC_API attnc_status attnc_kernel_parameter(const attnc_kernel* kernel, size_t index,
                                              attnc_parameter* parameter);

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

/* A checking mode, to call before a launch. It waits for the device, reads the offsets, lengths,
 * slots and page table, and fails with a message that names the first request at fault. Entries for
 * pages that the launch wouldn't touch may hold anything. `options` are those of the kernel's
 * graph. It can't be captured in a CUDA graph. */
ATTNC_API attnc_status attnc_check_requests(const attnc_attention_options* options,
                                            const attnc_kernel* kernel,
                                            const attnc_arguments* arguments);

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

/* The same, less the planning of KV splits, so that a step's layers plan once. The workspace must
 * be as the last launch of this call on this stream left it, which had the same lengths and
 * offsets. */
ATTNC_API attnc_status attnc_call_launch_planned(const attnc_call* call, void* const* data,
                                                 void* workspace, size_t workspace_size,
                                                 void* stream);

ATTNC_API void attnc_call_destroy(attnc_call* call);

/* ---- Tuning ---- */

typedef struct attnc_tuning attnc_tuning;

/* Is called often, on the thread that tunes. `stage` is "compiling", "timing" or "confirming". Once
 * it returns nonzero, no more candidates are compiled, and the best of those that are is kept. */
typedef int (*attnc_progress_callback)(const char* name, const char* stage, size_t done,
                                       size_t total, void* user_data);

typedef struct attnc_tune_options {
  size_t struct_size;
  int32_t candidates;           /* up to 1,000, with the default schedule; 0 means 16 */
  int32_t dry_run;              /* keeps no winner */
  double seconds_per_candidate; /* of timing, up to 60; 0 means 0.1 */
  double tolerance;             /* of the error against the default's results; 0 means the usual */
  attnc_progress_callback progress;
  void* user_data;
} attnc_tune_options;

/* Times schedules for the kernel's graph on these tensors, and keeps the winner in the tuning file,
 * where attnc_compile finds it from then on. `kernel` itself doesn't change. No tensor is written
 * to. It waits for the device and allocates memory there, so it can't be captured in a CUDA graph.
 * A candidate that faults or hangs gives ATTNC_DEVICE_ERROR, and only a new process can then use
 * the GPU. `options` and `tuning` may be null. */
ATTNC_API attnc_status attnc_tune(const attnc_kernel* kernel, const attnc_arguments* arguments,
                                  const attnc_tune_options* options, attnc_tuning** tuning);

/* The kernel's, as in attnc_event. A tuning's strings are valid as long as it is. */
ATTNC_API const char* attnc_tuning_name(const attnc_tuning* tuning);

typedef struct attnc_candidate {
  size_t struct_size;   /* the caller sets it */
  const char* schedule; /* as attnc_compile_options takes it */
  const char* dropped;  /* why, or null if it was timed */
  double seconds;       /* of one call; 0 if it was dropped */
  int32_t is_winner;
} attnc_candidate;

/* 0 for a graph with no schedule to choose, such as a merge. */
ATTNC_API size_t attnc_tuning_candidate_count(const attnc_tuning* tuning);

/* The first is the default schedule. */
ATTNC_API attnc_status attnc_tuning_candidate(const attnc_tuning* tuning, size_t index,
                                              attnc_candidate* candidate);

ATTNC_API void attnc_tuning_destroy(attnc_tuning* tuning);

/* ---- Deployment. Each of these is thread-safe, and holds for the whole process. ---- */

/* Reads and checks a file that `attnc bundle` wrote. attnc_compile then takes kernels from it, with
 * no NVRTC and no writable folder. It doesn't start the driver: attnc_compile refuses bundles that
 * are for none of the machine's GPUs. ATTNC_BUNDLE names further files, with colons between. */
ATTNC_API attnc_status attnc_load_bundle(const char* path);

/* While set, attnc_compile gives ATTNC_UNAVAILABLE for a CUDA kernel that no bundle or cache holds.
 * Once called, it overrides ATTNC_NEVER_COMPILE. */
ATTNC_API void attnc_set_never_compile(int enabled);

/* Each attnc_compile for a CUDA device is one event of the first five kinds. Later versions may add
 * kinds. */
enum {
  ATTNC_EVENT_COMPILE = 0,
  ATTNC_EVENT_MEMORY_HIT = 1,
  ATTNC_EVENT_DISK_HIT = 2,
  ATTNC_EVENT_BUNDLE_HIT = 3,
  ATTNC_EVENT_FAILURE = 4, /* no kernel was found or made */
  ATTNC_EVENT_BUNDLE_LOAD = 5
};

typedef struct attnc_event {
  size_t struct_size;
  int32_t kind;     /* ATTNC_EVENT_* */
  const char* name; /* the kernel's, or the bundle's path; valid during the callback */
  double seconds;   /* without the time that the driver takes to load the kernel */
} attnc_event;

/* It is called on the thread that waited, never by a launch, and may call attnc. Null stops it. */
typedef void (*attnc_event_callback)(const attnc_event* event, void* user_data);
ATTNC_API void attnc_set_event_callback(attnc_event_callback callback, void* user_data);

typedef struct attnc_counter {
  size_t struct_size; /* the caller sets it */
  uint64_t count;
  double seconds;
} attnc_counter;

/* The events of one kind since the process began. */
ATTNC_API attnc_status attnc_read_counter(int32_t kind, attnc_counter* counter);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
