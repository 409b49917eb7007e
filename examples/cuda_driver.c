#include "cuda_driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void* driver;

static void check(int result, const char* name) {
  if (result == 0) return;
  fprintf(stderr, "%s failed with CUDA error %d\n", name, result);
  exit(EXIT_FAILURE);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the lists come in parentheses of their own */
#define FIND(name, parameters) ((int(*) parameters)dlsym(driver, name))
#define CALL(name, parameters, arguments) check(FIND(name, parameters) arguments, name)
/* NOLINTEND(bugprone-macro-parentheses) */

int gpu_open(void) {
  int device = 0;
  void* context = NULL;
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == NULL || FIND("cuInit", (unsigned))(0) != 0) return 0;
  CALL("cuDeviceGet", (int*, int), (&device, 0));
  CALL("cuDevicePrimaryCtxRetain", (void**, int), (&context, device));
  CALL("cuCtxSetCurrent", (void*), (context));
  return 1;
}

void* gpu_allocate(size_t bytes) {
  void* memory = NULL;
  if (bytes != 0) CALL("cuMemAlloc_v2", (void**, size_t), (&memory, bytes));
  return memory;
}

void* gpu_create_stream(void) {
  void* stream = NULL;
  CALL("cuStreamCreate", (void**, unsigned), (&stream, 0));
  return stream;
}

void gpu_upload(void* destination, const void* source, size_t bytes) {
  CALL("cuMemcpyHtoD_v2", (void*, const void*, size_t), (destination, source, bytes));
}

void gpu_download(void* destination, const void* source, size_t bytes) {
  CALL("cuMemcpyDtoH_v2", (void*, const void*, size_t), (destination, source, bytes));
}

void gpu_fill(void* destination, unsigned char byte, size_t bytes) {
  CALL("cuMemsetD8_v2", (void*, unsigned char, size_t), (destination, byte, bytes));
}

void gpu_synchronize(void) { CALL("cuCtxSynchronize", (void), ()); }

void gpu_begin_capture(void* stream) {
  const int global_mode = 0; /* the strictest: a call that can't be captured fails */
  CALL("cuStreamBeginCapture_v2", (void*, int), (stream, global_mode));
}

void* gpu_end_capture(void* stream) {
  void* graph = NULL;
  void* ready = NULL;
  CALL("cuStreamEndCapture", (void*, void**), (stream, &graph));
  CALL("cuGraphInstantiateWithFlags", (void**, void*, unsigned long long), (&ready, graph, 0));
  CALL("cuGraphUpload", (void*, void*), (ready, stream));
  return ready;
}

float gpu_time_graph(void* graph, void* stream) {
  static void* start;
  static void* stop;
  float milliseconds = 0;
  if (start == NULL) {
    CALL("cuEventCreate", (void**, unsigned), (&start, 0));
    CALL("cuEventCreate", (void**, unsigned), (&stop, 0));
  }
  CALL("cuEventRecord", (void*, void*), (start, stream));
  CALL("cuGraphLaunch", (void*, void*), (graph, stream));
  CALL("cuEventRecord", (void*, void*), (stop, stream));
  CALL("cuEventSynchronize", (void*), (stop));
  CALL("cuEventElapsedTime", (float*, void*, void*), (&milliseconds, start, stop));
  return milliseconds;
}
