/* The C API at its smallest: causal attention on the CPU interpreter, which needs no GPU. */
#include <attnc/attnc.h>

#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3, SIZE = 8 };

static void check(attnc_status status) {
  if (status == ATTNC_OK) return;
  fprintf(stderr, "error: %s\n", attnc_last_error());
  exit(EXIT_FAILURE);
}

/* A bfloat16 is the upper half of a float. */
typedef union {
  float value;
  uint32_t bits;
} Float;
static uint16_t narrow(float value) { return (uint16_t)((Float){.value = value}.bits >> 16); }
static float widen(uint16_t bits) { return (Float){.bits = (uint32_t)bits << 16}.value; }

int main(void) {
  const attnc_device cpu = {ATTNC_DEVICE_CPU, 0};
  const attnc_dtype bfloat16 = {ATTNC_CODE_BFLOAT, 16, 1};
  const attnc_attention_options options = {.struct_size = sizeof options,
                                           .dtype = bfloat16,
                                           .causal = ATTNC_CAUSAL_TOP_LEFT,
                                           .head_size = SIZE};
  const attnc_compile_options target = {.struct_size = sizeof target, .device = cpu};
  attnc_graph* graph = NULL;
  attnc_kernel* kernel = NULL;
  check(attnc_graph_create_attention(&options, &graph));
  check(attnc_compile(graph, &target, &kernel));

  /* All scores are equal, so each query gets the mean of the values up to its own. */
  uint16_t zeros[TOKENS][SIZE] = {0};
  uint16_t values[TOKENS][SIZE] = {{narrow(2)}, {narrow(4)}, {narrow(12)}};
  uint16_t out[TOKENS][SIZE] = {0};
  const int64_t shape[] = {1, 1, TOKENS, SIZE};
  const attnc_tensor tensors[] = {{zeros, cpu, 4, bfloat16, shape},
                                  {zeros, cpu, 4, bfloat16, shape},
                                  {values, cpu, 4, bfloat16, shape},
                                  {out, cpu, 4, bfloat16, shape}};
  const attnc_arguments arguments = {sizeof arguments, tensors, 4};
  check(attnc_launch(kernel, &arguments, NULL, 0, NULL));
  printf("attnc %s: the running means of 2, 4 and 12 are %g, %g and %g\n", attnc_version(),
         widen(out[0][0]), widen(out[1][0]), widen(out[2][0]));

  attnc_kernel_destroy(kernel);
  attnc_graph_destroy(graph);
  return EXIT_SUCCESS;
}
