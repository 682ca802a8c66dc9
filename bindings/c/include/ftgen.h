/* ftgen: the expert layers of Mixture-of-Experts models. Generated from bindings/c/src by cbindgen.
 *
 * A function that can fail returns NULL on success, or an error to pass to ftgen_error_free. Strings are UTF-8.
 * One thread at a time may use an ftgen_experts; different ones are independent.
 *
 * Options are the members of one JSON object. Each may be left out; docs/embedding.md gives their defaults.
 *
 *   The model  format, activation, alpha, limit, caps, weight_on_input, revision, adapter, writer, ignore
 *   Kernels    bundle, precision ("fast", "precise", "fp8"), reproducible, ignore_profile
 *   Where      backend ("auto", "cpu", "gpu", "offload", "hybrid"), layers, experts, host_bytes, trace
 *   The CPU    threads, cores, rank, openmp, isa, dedup
 *   The GPU    device, current_context, max_decode_tokens, tuned_decode_tokens, workspace_bytes
 *   Its cache  slots, cache_bytes, reserve_bytes, policy ("decayed", "lru"), pools ("layout", "layer"), usage,
 *              fetch_fraction, wait ("stream", "spin", "host"), deadline_ms */

#ifndef FTGEN_H
#define FTGEN_H

#include <stddef.h>
#include <stdint.h>

// The kinds of failure. Later releases may add more.
typedef enum ftgen_error_code {
  // The kind of NULL, which is no error.
  FTGEN_ERROR_CODE_NONE = 0,
  FTGEN_ERROR_CODE_INPUT,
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

// Tensors on their way to an ftgen_experts.
typedef struct ftgen_handover ftgen_handover;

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

// One of a parallel-for's calls.
typedef void (*ftgen_job)(void *argument);

// Calls `job(argument)` up to `threads` times, each on a thread with 2 MiB of free stack, and returns when the calls
// have. They need not run at the same time. Each thread is left as it was found.
typedef void (*ftgen_parallel_for)(void *context, size_t threads, ftgen_job job, void *argument);

// One batch for one layer. Zero it, then set `size` to its sizeof and the members that you need.
typedef struct ftgen_batch {
  size_t size;
  // The arrays. `y` may be `x` itself, and in host memory it may overlap the inputs in any way.
  struct ftgen_step step;
  // Elements from one token's ids to the next one's; 0 stands for top_k.
  size_t ids_stride;
  // The same for the weights.
  size_t weights_stride;
  // On the cpu backend, how many threads take part; 0 stands for the instance's number.
  size_t threads;
  // On the cpu backend, the engine's threads in place of the instance's, or NULL.
  ftgen_parallel_for parallel_for;
  // The first argument of `parallel_for`.
  void *context;
} ftgen_batch;

// What an instance has done so far. Set `size` to its sizeof. An expert counts once in a step.
typedef struct ftgen_statistics {
  size_t size;
  // The calls that have been served, and their tokens.
  uint64_t steps;
  uint64_t tokens;
  // Routed experts that the GPU cache held, that it lacked, and that it lacked and fetched.
  uint64_t hits;
  uint64_t misses;
  uint64_t fetched;
} ftgen_statistics;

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
// The arrays have the step's shapes.
struct ftgen_error *ftgen_forward(struct ftgen_experts *experts, size_t layer, const struct ftgen_step *step);

// ftgen_forward with strides, and on the engine's threads.
//
// # Safety
//
// The batch has the size that it states, and its arrays have its shapes.
struct ftgen_error *ftgen_run(struct ftgen_experts *experts, size_t layer, const struct ftgen_batch *batch);

// ftgen_submit with strides.
//
// # Safety
//
// As for ftgen_submit; the batch has the size that it states.
struct ftgen_error *ftgen_start(struct ftgen_experts *experts,
                                size_t layer,
                                const struct ftgen_batch *batch,
                                void *stream);

// Starts a step whose arrays are in GPU memory, on a CUDA or HIP stream. Follow it with ftgen_wait; what the caller
// puts on the stream in between overlaps the CPU's share. Both can be captured in a graph. Steps may come on
// different streams: each waits for the one before.
//
// # Safety
//
// The stream is live, and the arrays have the step's shapes and stay valid until the stream has passed the wait.
// No replay of a graph overlaps another of the instance's steps.
struct ftgen_error *ftgen_submit(struct ftgen_experts *experts,
                                 size_t layer,
                                 const struct ftgen_step *step,
                                 void *stream);

// Makes the stream wait for the submitted step and complete `y`. It does not block the host.
//
// # Safety
//
// The stream is the one on which the step was started.
struct ftgen_error *ftgen_wait(struct ftgen_experts *experts, void *stream);

// Says which experts the next step, which is of this layer, is likely to route to, the likeliest first. The first 32
// count, and any id is harmless.
//
// # Safety
//
// `ids` has `count` elements in host memory.
struct ftgen_error *ftgen_prefetch(struct ftgen_experts *experts, size_t layer, const int32_t *ids, size_t count);

// ftgen_prefetch for ids in GPU memory, on a stream. It can be captured, and may come between a start and its wait.
//
// # Safety
//
// As for ftgen_submit.
struct ftgen_error *ftgen_start_prefetch(struct ftgen_experts *experts,
                                         size_t layer,
                                         struct ftgen_array ids,
                                         size_t count,
                                         void *stream);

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

// Gives the counters of the report. Members that this library does not know become 0.
//
// # Safety
//
// The struct has the size that it states.
struct ftgen_error *ftgen_get_statistics(struct ftgen_experts *experts, struct ftgen_statistics *statistics);

// The error's kind.
enum ftgen_error_code ftgen_error_kind(const struct ftgen_error *error);

// The cause and the remedy; valid until the error is freed. That of NULL is empty.
const char *ftgen_error_message(const struct ftgen_error *error);

// Frees an error. NULL is allowed.
void ftgen_error_free(struct ftgen_error *error);

// Says why a layer cannot run in a format such as "nvfp4" or "q4_k+q4_k+q6_k", or returns NULL if it can. `layer` is
// as for ftgen_handover_declare. It reads and compiles nothing.
//
// # Safety
//
// The strings end in NUL.
struct ftgen_error *ftgen_supports(const char *layer, const char *format);

// Begins a hand-over. `config` is the text of a config.json, which declares the layers, or NULL. `options` is as for
// ftgen_load.
//
// # Safety
//
// The strings end in NUL.
struct ftgen_error *ftgen_handover_begin(const char *config, const char *options, struct ftgen_handover **handover);

// Declares a layer, before its tensors. `layer` is a JSON object such as {"hidden": 2048, "intermediate": 768,
// "experts": 128, "top_k": 8, "activation": "silu"}. It may also have "alpha", "limit", "weight_on_input",
// "quantization" (a quantization_config), "transposed" and "interleaved".
//
// # Safety
//
// The string ends in NUL.
struct ftgen_error *ftgen_handover_declare(struct ftgen_handover *handover, size_t number, const char *layer);

// Copies a tensor, which the caller may then free. `name` is in any checkpoint's spelling, and a tensor that is not
// of the routed experts is passed over. `kind` is a safetensors or ggml type, such as "BF16" or "q4_k". `shape` has
// its outermost dimension first.
//
// # Safety
//
// The strings end in NUL, `shape` has `dimensions` elements, and `data` has `bytes` bytes.
struct ftgen_error *ftgen_handover_push(struct ftgen_handover *handover,
                                        const char *name,
                                        const char *kind,
                                        const size_t *shape,
                                        size_t dimensions,
                                        const void *data,
                                        size_t bytes);

// Checks that no tensor is missing, and loads the experts. It frees the hand-over, also when it fails.
//
// # Safety
//
// `experts` is the caller's place for the result.
struct ftgen_error *ftgen_handover_finish(struct ftgen_handover *handover, struct ftgen_experts **experts);

// Gives up a hand-over that has not been finished. NULL is allowed.
void ftgen_handover_free(struct ftgen_handover *handover);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FTGEN_H */
