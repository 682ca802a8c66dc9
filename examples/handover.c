// An engine that has its own weights and its own threads. It prints ftgen's output beside its own.
//
//   cc examples/handover.c $(pkg-config --cflags --libs ftgen) -lm -pthread -o handover && ./handover
#include <ftgen.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 64, WIDTH = 32, EXPERTS = 4, TOKENS = 3, TOP_K = 2, THREADS = 2 };

static void check(ftgen_error *error) {
    if (!error) return;
    fprintf(stderr, "%s\n", ftgen_error_message(error));
    exit(1);
}

// Matrix 0 is the gate, 1 is up and 2 is down.
static float weight(int expert, int matrix, int index) { return sinf(expert * 7 + matrix * 3 + index * 0.37f) / 8; }

static ftgen_experts *hand_over(void) {
    const char *layer = "{\"hidden\": 64, \"intermediate\": 32, \"experts\": 4, \"top_k\": 2, \"activation\": \"relu\"}";
    const char *matrices[] = {"gate", "up", "down"};
    ftgen_handover *handover;
    ftgen_experts *experts;
    check(ftgen_supports(layer, "f32"));
    check(ftgen_handover_begin(NULL, "{\"backend\": \"cpu\"}", &handover));
    check(ftgen_handover_declare(handover, 0, layer));
    for (int expert = 0; expert < EXPERTS; expert++)
        for (int matrix = 0; matrix < 3; matrix++) {
            char name[64];
            float values[HIDDEN * WIDTH];
            size_t shape[] = {matrix < 2 ? WIDTH : HIDDEN, matrix < 2 ? HIDDEN : WIDTH};
            for (int index = 0; index < HIDDEN * WIDTH; index++) values[index] = weight(expert, matrix, index);
            snprintf(name, sizeof name, "layers.0.experts.%d.%s_proj.weight", expert, matrices[matrix]);
            check(ftgen_handover_push(handover, name, "F32", shape, 2, values, sizeof values));
        }
    check(ftgen_handover_finish(handover, &experts));
    return experts;
}

struct call {
    ftgen_job job;
    void *argument;
};

static void *enter(void *call) {
    ((struct call *)call)->job(((struct call *)call)->argument);
    return NULL;
}

// A real engine would wake the threads that it has.
static void parallel_for(void *calls, size_t threads, ftgen_job job, void *argument) {
    pthread_t started[THREADS];
    struct call call = {job, argument};
    for (size_t thread = 0; thread < threads; thread++) pthread_create(&started[thread], NULL, enter, &call);
    for (size_t thread = 0; thread < threads; thread++) pthread_join(started[thread], NULL);
    *(size_t *)calls += threads;
}

// The first value of an expert's output.
static float first_output(int expert, const float *x) {
    float output = 0;
    for (int row = 0; row < WIDTH; row++) {
        float gate = 0, up = 0;
        for (int column = 0; column < HIDDEN; column++) {
            gate += weight(expert, 0, row * HIDDEN + column) * x[column];
            up += weight(expert, 1, row * HIDDEN + column) * x[column];
        }
        output += weight(expert, 2, row) * fmaxf(gate, 0) * up;
    }
    return output;
}

int main(void) {
    // The router has ranked every expert, and the first two of each token count.
    int32_t ranked[TOKENS][EXPERTS] = {{0, 1, 2, 3}, {3, 1, 0, 2}, {2, 3, 1, 0}};
    float weights[TOKENS][TOP_K] = {{0.75f, 0.25f}, {0.5f, 0.5f}, {0.6f, 0.4f}}, x[TOKENS][HIDDEN], own = 0;
    for (int token = 0; token < TOKENS; token++)
        for (int column = 0; column < HIDDEN; column++) x[token][column] = cosf(token + column * 0.4f);
    for (int route = 0; route < TOP_K; route++) own += weights[2][route] * first_output(ranked[2][route], x[2]);

    ftgen_experts *experts = hand_over();
    size_t calls = 0;
    ftgen_array in_place = {x, FTGEN_DTYPE_F32};
    ftgen_batch batch = {
        .size = sizeof batch,
        .step = {TOKENS, TOP_K, in_place, {ranked, FTGEN_DTYPE_I32}, {weights, FTGEN_DTYPE_F32}, in_place},
        .ids_stride = EXPERTS,
        .threads = THREADS,
        .parallel_for = parallel_for,
        .context = &calls,
    };
    check(ftgen_run(experts, 0, &batch));

    ftgen_statistics statistics = {.size = sizeof statistics};
    check(ftgen_get_statistics(experts, &statistics));
    printf("{\"ftgen\": %g, \"own\": %g, \"calls\": %zu, \"tokens\": %d}\n", x[2][0], own, calls, (int)statistics.tokens);
    ftgen_free(experts);
}
