/* Uses the C API, and measures the host time of launching a one-kernel plan. Needs a GPU. */
#include "cuda_driver.h"

#include <attnc/attnc.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* A burst is short enough that the driver's queue never fills, so no launch waits for the GPU. */
enum { TENSORS = 4, BURST = 200, ROUNDS = 51 };

static void check(attnc_status status) {
  if (status == ATTNC_OK) return;
  fprintf(stderr, "error: %s\n", attnc_last_error());
  exit(EXIT_FAILURE);
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void* left, const void* right) {
  const double difference = *(const double*)left - *(const double*)right;
  return (difference > 0) - (difference < 0);
}

static void report(const char* name, double* times) {
  qsort(times, ROUNDS, sizeof *times, ascending);
  printf("%-18s median %.2f us, best %.2f us\n", name, times[ROUNDS / 2], times[0]);
}

int main(void) {
  if (!gpu_open()) {
    fprintf(stderr, "error: there is no GPU to launch on; check nvidia-smi\n");
    return EXIT_FAILURE;
  }
  const int64_t shape[] = {1, 16, 2048, 128};
  const attnc_dtype bfloat16 = {ATTNC_CODE_BFLOAT, 16, 1};
  const attnc_attention_options options = {.struct_size = sizeof options,
                                           .dtype = bfloat16,
                                           .causal = ATTNC_CAUSAL_TOP_LEFT,
                                           .head_size = shape[3]};
  attnc_graph* graph = NULL;
  attnc_kernel* kernel = NULL;
  check(attnc_graph_create_attention(&options, &graph));
  check(attnc_compile(graph, NULL, &kernel));

  const size_t bytes = 2 * (size_t)(shape[0] * shape[1] * shape[2] * shape[3]);
  void* zeros = calloc(bytes, 1);
  void* data[TENSORS];
  attnc_tensor tensors[TENSORS];
  for (int n = 0; n < TENSORS; ++n) {
    data[n] = gpu_allocate(bytes);
    gpu_upload(data[n], zeros, bytes);
    tensors[n] = (attnc_tensor){data[n], {ATTNC_DEVICE_CUDA, 0}, 4, bfloat16, shape};
  }
  free(zeros);
  const attnc_arguments arguments = {sizeof arguments, tensors, TENSORS};
  attnc_call* call = NULL;
  size_t size = 0;
  check(attnc_call_create(kernel, &arguments, &call));
  check(attnc_workspace_size(kernel, &arguments, &size));
  void* workspace = gpu_allocate(size);
  void* stream = gpu_create_stream();

  double times[2][ROUNDS];
  for (int round = 0; round < 2 * ROUNDS; ++round) {
    const int prepared = round % 2;
    const double start = microseconds();
    for (int n = 0; n < BURST; ++n)
      check(prepared ? attnc_call_launch(call, data, workspace, size, stream)
                     : attnc_launch(kernel, &arguments, workspace, size, stream));
    times[prepared][round / 2] = (microseconds() - start) / BURST;
    gpu_synchronize();
  }
  report("attnc_launch", times[0]);
  report("attnc_call_launch", times[1]);

  attnc_call_destroy(call);
  attnc_kernel_destroy(kernel);
  attnc_graph_destroy(graph);
  return EXIT_SUCCESS;
}
