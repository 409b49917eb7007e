/* The few CUDA driver calls that the examples need, found at run time so that they build with no
 * CUDA toolkit. An application would call the CUDA runtime instead. */
#ifndef ATTNC_EXAMPLES_CUDA_DRIVER_H
#define ATTNC_EXAMPLES_CUDA_DRIVER_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes the primary context of device 0 current. Returns 0 if there is no GPU. */
int gpu_open(void);

/* Each of these ends the program if it fails. What they create lasts until it ends. */
void* gpu_allocate(size_t bytes);
void* gpu_create_stream(void);
void gpu_upload(void* destination, const void* source, size_t bytes);
void gpu_download(void* destination, const void* source, size_t bytes);
void gpu_fill(void* destination, unsigned char byte, size_t bytes);
void gpu_synchronize(void);

/* What is queued on `stream` between these two becomes a CUDA graph, ready to launch. */
void gpu_begin_capture(void* stream);
void* gpu_end_capture(void* stream);

/* Launches the graph and waits for it. Returns the milliseconds between two events around it. */
float gpu_time_graph(void* graph, void* stream);

#ifdef __cplusplus
}
#endif

#endif
