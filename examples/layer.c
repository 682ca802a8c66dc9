// Runs one token through a model's first expert layer.
//
//   bindings/c/install ~/.local
//   cc examples/layer.c $(pkg-config --cflags --libs ftgen) -o layer
//   ./layer granite-3.1-1b-a400m '{"format": "q4_k", "layers": [0]}'
#include <ftgen.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ftgen_error *error) {
  if (!error) return;
  fprintf(stderr, "error %d: %s\n", (int)ftgen_error_kind(error), ftgen_error_message(error));
  ftgen_error_free(error);
  exit(1);
}

int main(int argc, char **argv) {
  ftgen_experts *experts;
  ftgen_layer layer;
  check(ftgen_load(argc > 1 ? argv[1] : NULL, argc > 2 ? argv[2] : NULL, &experts));
  check(ftgen_layer_at(experts, 0, &layer));

  float x[layer.hidden], y[layer.hidden], weights[] = {0.75f, 0.25f};
  int32_t ids[] = {0, 1};
  for (size_t i = 0; i < layer.hidden; i++) x[i] = (float)(i % 7) - 3;
  ftgen_step step = {
      .tokens = 1,
      .top_k = 2,
      .x = {x, FTGEN_DTYPE_F32},
      .ids = {ids, FTGEN_DTYPE_I32},
      .weights = {weights, FTGEN_DTYPE_F32},
      .y = {y, FTGEN_DTYPE_F32},
  };
  check(ftgen_forward(experts, layer.number, &step));

  const char *report;
  check(ftgen_report(experts, &report));
  printf("{\"version\": \"%s\", \"y\": [%.9g, %.9g, %.9g], \"report\": %s}\n", ftgen_version(), y[0], y[1], y[2], report);
  ftgen_free(experts);
  return 0;
}
