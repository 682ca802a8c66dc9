/* ftgen: the expert layers of Mixture-of-Experts models. Generated from bindings/c/src by cbindgen.
 *
 * A function that can fail returns NULL on success, or an error to pass to ftgen_error_free. Strings are UTF-8.
 * One thread at a time may use an ftgen_experts; different ones are independent. */

#ifndef FTGEN_H
#define FTGEN_H

#include <stddef.h>
#include <stdint.h>

// The kinds of failure. Later releases may add more.
typedef enum ftgen_error_code {
  FTGEN_ERROR_CODE_INPUT = 1,
  FTGEN_ERROR_CODE_MODEL,
  FTGEN_ERROR_CODE_BUNDLE,
  FTGEN_ERROR_CODE_UNAVAILABLE,
  FTGEN_ERROR_CODE_MEMORY,
  FTGEN_ERROR_CODE_COMPILE,
  FTGEN_ERROR_CODE_DEVICE,
  FTGEN_ERROR_CODE_WORKER,
  FTGEN_ERROR_CODE_IO,
  FTGEN_ERROR_CODE_INTERNAL,
} ftgen_error_code;

// The element types.
typedef enum ftgen_dtype {
  FTGEN_DTYPE_F32,
  FTGEN_DTYPE_F16,
  FTGEN_DTYPE_BF16,
  FTGEN_DTYPE_I32,
  FTGEN_DTYPE_I64,
} ftgen_dtype;

// Why a call failed.
typedef struct ftgen_error ftgen_error;

// A loaded model's expert layers.
typedef struct ftgen_experts ftgen_experts;

// A layer that has experts.
typedef struct ftgen_layer {
  // The model's own number for it, which the other calls take.
  size_t number;
  size_t hidden;
  size_t intermediate;
  size_t experts;
  size_t top_k;
} ftgen_layer;

// A contiguous array.
typedef struct ftgen_array {
  const void *data;
  // An ftgen_dtype.
  uint32_t dtype;
} ftgen_array;

// One batch for one layer.
typedef struct ftgen_step {
  size_t tokens;
  // Routes per token.
  size_t top_k;
  // [tokens, hidden] floats. On a GPU, aligned to 16 bytes.
  struct ftgen_array x;
  // [tokens, top_k] integers. -1 skips a route, and an id may repeat.
  struct ftgen_array ids;
  // [tokens, top_k] floats.
  struct ftgen_array weights;
  // [tokens, hidden] floats, which the call writes. On a GPU, aligned to 16 bytes.
  struct ftgen_array y;
} ftgen_step;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *ftgen_version(void);

// Loads a model: a folder, a file, a hub id or a preset. `options` is NULL or a JSON object, such as
// {"backend": "hybrid", "bundle": "kernels"}. Without a bundle it generates the kernels, which needs LLVM.
//
// # Safety
//
// The strings end in NUL.
struct ftgen_error *ftgen_load(const char *model, const char *options, struct ftgen_experts **experts);

// Stops the threads and frees the weights. No step may still run, and no graph that captured one may be replayed.
// NULL is allowed.
void ftgen_free(struct ftgen_experts *experts);

// How many layers are loaded.
size_t ftgen_layer_count(const struct ftgen_experts *experts);

// Describes the loaded layer at an index below ftgen_layer_count.
struct ftgen_error *ftgen_layer_at(const struct ftgen_experts *experts, size_t index, struct ftgen_layer *layer);

// Runs a step whose arrays are in host memory, on any backend, and returns when `y` is written.
//
// # Safety
//
// The arrays have the step's shapes, and `y` overlaps no other.
struct ftgen_error *ftgen_forward(struct ftgen_experts *experts, size_t layer, const struct ftgen_step *step);

// Starts a step whose arrays are in GPU memory, on a CUDA or HIP stream. Follow it with ftgen_wait; what the caller
// puts on the stream in between overlaps the CPU's share. Both can be captured in a graph.
//
// # Safety
//
// The stream is live, and the arrays have the step's shapes and stay valid until the stream has passed the wait.
struct ftgen_error *ftgen_submit(struct ftgen_experts *experts,
                                 size_t layer,
                                 const struct ftgen_step *step,
                                 void *stream);

// Makes the stream wait for the submitted step and complete `y`. It does not block the host.
//
// # Safety
//
// The stream is the one given to ftgen_submit.
struct ftgen_error *ftgen_wait(struct ftgen_experts *experts, void *stream);

// Reports a fault of the GPU steps that have finished: an id out of range, or a worker that missed its deadline.
struct ftgen_error *ftgen_check(struct ftgen_experts *experts);

// Changes how many experts the GPU cache holds, between steps. Capture graphs again afterwards.
struct ftgen_error *ftgen_resize_cache(struct ftgen_experts *experts, size_t slots);

// Writes how often the GPU cache has seen each expert routed to, as a file for the option "usage".
//
// # Safety
//
// The path ends in NUL.
struct ftgen_error *ftgen_save_usage(struct ftgen_experts *experts, const char *path);

// Gives the backend, tier, threads, cache figures and every fallback as JSON, valid until the next report or
// ftgen_free.
struct ftgen_error *ftgen_report(struct ftgen_experts *experts, const char **json);

// The error's kind.
enum ftgen_error_code ftgen_error_kind(const struct ftgen_error *error);

// The cause and the remedy; valid until the error is freed.
const char *ftgen_error_message(const struct ftgen_error *error);

// Frees an error. NULL is allowed.
void ftgen_error_free(struct ftgen_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FTGEN_H */
