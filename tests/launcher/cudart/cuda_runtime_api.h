/* What a launcher and its example use of the CUDA runtime. MockRuntime.cpp defines it. */
#pragma once

#include <stddef.h>

#define CUDART_VERSION 13000

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int cudaError_t;
typedef void* cudaFunction_t;
typedef void* cudaStream_t;
enum { cudaSuccess = 0, cudaEnableDefault = 0, cudaMemcpyDefault = 4 };

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* symbol);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned version,
                                             unsigned long long flags);
cudaError_t cudaMalloc(void** address, size_t bytes);
cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, int kind);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
